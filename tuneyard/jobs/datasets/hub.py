"""Fetching a Hugging Face dataset as a JSONL file, which is then read like any upload."""

import errno
from pathlib import Path

from django.conf import settings

from tuneyard.common.errors import TuneyardError, UnavailableError, UserError
from tuneyard.common.hub import hub_credential
from tuneyard.jobs.datasets.create import check_size
from tuneyard.jobs.datasets.hub_cards import checked_revision
from tuneyard.jobs.validation_queue.claims import ClaimLostError, Progress
from tuneyard.spec.job import HubDataset
from tuneyard.spec.manifest import file_sha256


def fetch_hub_dataset(source: HubDataset, token: str | None, target: Path, progress: Progress) -> str:
    """Returns the commit, or for the operator's folder the hash of the rows."""
    # The operator's folder stands in for the hub on sites that cannot reach it.
    mirror = settings.DATASETS_FOLDER / source.hub if settings.DATASETS_FOLDER else None
    if mirror is not None and mirror.is_dir():
        path = str(mirror)
    elif Path(source.hub).exists():
        # `load_dataset` would take the name for a path on the server.
        raise UserError(f"'{source.hub}' cannot be used as a dataset id on this server. Upload the file instead.")
    else:
        path = source.hub
    try:
        return _write_rows(path, source, token, target, progress)
    except (TuneyardError, ClaimLostError):
        raise
    except Exception as error:
        cause = " ".join(str(error).replace(path, source.hub).split())[:400]
        if _is_temporary(error):
            fix = "Try again later, or ask the operator to check the server's network and disk."
            raise UnavailableError(f"Could not load {source.hub}: {cause} {fix}") from error
        fix = "Check the id, config and split. For a gated dataset, save a Hugging Face token on your account page."
        raise UserError(f"Could not load {source.hub}: {cause} {fix}", code="hub_dataset_failed") from error


def _is_temporary(error: BaseException | None) -> bool:
    """Whether the error is temporary.

    `datasets` wraps errors, sometimes with `from None`, so follow the context too.
    """
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
    from huggingface_hub.utils import httpx

    seen = []
    # Offline mode is the operator's choice, which no wait will change.
    while error is not None and error not in seen and not isinstance(error, OfflineModeIsEnabled):
        if isinstance(error, HfHubHTTPError | httpx.HTTPStatusError):
            return error.response.status_code in (408, 429) or error.response.status_code >= 500
        if isinstance(error, httpx.TransportError | ConnectionError | TimeoutError):
            return True
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        seen.append(error)
        error = error.__cause__ or error.__context__
    return False


def _write_rows(path: str, source: HubDataset, token: str | None, target: Path, progress: Progress) -> str:
    from datasets import load_dataset_builder

    from tuneyard.jobs.datasets.hub_rows import lines_of

    revision, split = checked_revision(path, token), source.split or "train"
    builder = load_dataset_builder(
        path,
        source.config,
        revision=revision,
        token=hub_credential(token),
        cache_dir=str(settings.HOME / "cache" / "datasets"),
    )
    splits = builder.info.splits
    expected, count = splits[split].num_examples if splits and split in splits else 0, 0

    def report() -> None:
        progress(min(1, count / expected) if expected else 0)

    with target.open("wb") as file:
        for count, line in enumerate(lines_of(builder, split, target.parent, report)):
            file.write(line)
            # A row with an image may have megabytes.
            if count % 1000 == 0 or len(line) > 20_000:
                check_size(file.tell(), "hub")
                report()
    return revision or file_sha256(target)
