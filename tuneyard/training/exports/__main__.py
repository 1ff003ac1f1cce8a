"""`python -m tuneyard.training.exports`: reads a `LocalExport` from standard input, and does it."""

import json
import sys
from pathlib import Path

import transformers
from huggingface_hub import get_token, snapshot_download

from tuneyard.common.errors import UserError
from tuneyard.common.hub import explained_hub_errors
from tuneyard.common.model_files import DESCRIPTION_PATTERNS, WEIGHT_PATTERNS
from tuneyard.spec.load_commands import ADAPTER_CONFIG, TUNED_BASE
from tuneyard.spec.local_export import LocalExport
from tuneyard.training.checkpoints.outputs import whole_folder
from tuneyard.training.exports.build import build
from tuneyard.training.exports.card import write_card
from tuneyard.training.exports.request import Request, Source, unusable
from tuneyard.training.runtime.failures import explain


def export_folders(task: LocalExport) -> None:
    sources = [
        Source(given.id, path, given.weight) for given, path in zip(task.spec.sources, task.folders, strict=True)
    ]
    name, path, revision = _base_model(task.model, sources)
    if path.resolve() == task.output_dir.resolve():
        raise UserError(f"{path} is the base model, which would be overwritten. Choose another output_dir.")
    settings = task.spec.model_dump(include={"format", "quantization", "precision", "shard_gib"})
    request, last = Request(sources, path, name, revision, title=task.output_dir.name, **settings), ""

    def progress(share: float, doing: str) -> None:
        nonlocal last
        if doing != last:
            print(f"{share:4.0%} {(last := doing)}", file=sys.stderr)

    with whole_folder(task.target) as staging:
        built = build(request, staging, progress)
        write_card(staging, request, built, [None] * len(sources), None)
    for note in built.notes:
        print(f"warning: {note}", file=sys.stderr)


def _base_model(given: str | None, sources: list[Source]) -> tuple[str, Path, str | None]:
    """Returns the base model's name, its folder, and for a hub model its revision."""
    named = {_trained_on(source) for source in sources if source.is_adapter}
    if any(name == str(source.folder / TUNED_BASE) for name, _ in named for source in sources):
        # Such an adapter would merge into the published model without complaint, and answer wrongly.
        given = None
    if given is None and len(named) != 1:
        cause = "The adapters name different base models" if named else "None of the sources is an adapter"
        raise UserError(f"{cause}. Name the base model in the file.")
    model = given or next(iter(named))[0]
    # An operator's model goes by its folder's name in a job's file, and by its path in the adapter's config.
    if not Path(model).exists() and len(paths := {name for name, _ in named if Path(name).name == model}) == 1:
        model = paths.pop()
    if others := {name for name, _ in named if name and Path(name).name != Path(model).name}:
        print(f"warning: Merging into {model} what was trained on {', '.join(sorted(others))}.", file=sys.stderr)
    if (folder := Path(model)).joinpath("config.json").is_file():
        return folder.name, folder, None
    if model.count("/") != 1:
        raise UserError(f"The base model '{model}' is no folder on this machine, and no hub id. Name it in the file.")
    revisions = {revision for name, revision in named if name == model and revision}
    if len(revisions) > 1:
        raise UserError(f"The adapters were trained on different revisions of {model}. Export them separately.")
    with explained_hub_errors(model, get_token(), "run `hf auth login`"):
        patterns = DESCRIPTION_PATTERNS + WEIGHT_PATTERNS
        revision = next(iter(revisions), None)
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    return model, folder, folder.name


def _trained_on(source: Source) -> tuple[str, str | None]:
    try:
        config = json.loads((source.folder / ADAPTER_CONFIG).read_bytes())
        base = config.get("base_model_name_or_path") or ""
        return str(source.folder / TUNED_BASE) if base == f"./{TUNED_BASE}" else base, config.get("revision")
    except (OSError, ValueError, AttributeError) as error:
        raise unusable(source.name, f"its {ADAPTER_CONFIG} cannot be read ({error})") from None


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        export_folders(LocalExport.model_validate_json(sys.stdin.buffer.read()))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        sys.exit(f"Error: {explain(error).message}")
