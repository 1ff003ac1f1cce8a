"""Pushing an export to the Hugging Face Hub, as one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_session
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from tuneyard.common.errors import TuneyardError, UnavailableError, UserError
from tuneyard.spec.export import HubTarget
from tuneyard.training.exports.request import OnProgress

# The client's default is to wait for ever.
SILENCE_SECONDS = 120
# Loaders prefer some of these to the files of a later export: an adapter's config to a whole model, one file to shards.
_LOADED_PATTERNS = [
    *("model*.safetensors", "pytorch_model*.bin", "*.index.json", "adapter_model.*", "adapter_config.json"),
    *("config.json", "generation_config.json", "chat_template.*", "tokenizer*.json", "tokenizer.model"),
    *(
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "vocab.txt",
        "merges.txt",
        "*processor_config.json",
        "model-*.gguf",
        "Modelfile",
    ),
]
_CARD, _OTHER_CARD = "README.md", "MODEL_CARD.md"
_SAVE_TOKEN = "Save a Hugging Face token with write access on your account page."


class Repository:
    def __init__(self, target: HubTarget, token: str | None, mark: str) -> None:
        """`mark` goes in the commit's title. By it a retry knows the commit whose answer was lost for its own."""
        self._target = target
        self._title = f"Export from Tuneyard ({mark})"
        self._token = (token or "").strip()
        # With no token the client would use the operator's own, and it quotes one that cannot go in a header.
        if not re.fullmatch(r"[!-~]+", self._token):
            problem = "is not a Hugging Face token" if self._token else "is missing"
            raise UserError(f"The token to push with {problem}. {_SAVE_TOKEN}", code="hub_refused")
        try:
            validate_repo_id(target.repo)
        except HFValidationError as error:
            raise UserError(f"The repository's name is not allowed. {error}", code="hub_refused") from None
        self._api = HfApi(token=self._token)

    def require_access(self) -> None:
        """Changes nothing on the hub, so it can come before the work."""
        with self._online():
            account = self._api.whoami()
            role = account.get("auth", {}).get("accessToken", {}).get("role")
            if role == "read":
                raise UserError(f"Your Hugging Face token is read-only. {_SAVE_TOKEN}", code="hub_refused")
            owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
            if self._api.repo_exists(self._target.repo):
                self._api.auth_check(self._target.repo, write=True)
                self._require_privacy()
                self._require_no_model(self._api.list_repo_files(self._target.repo))
            # A fine-grained token need not list its organisations, so the hub decides when the repository is made.
            elif role != "fineGrained" and self._target.repo.partition("/")[0].lower() not in map(str.lower, owners):
                raise UserError(
                    f"Your Hugging Face token cannot make {self._target.repo}. "
                    f"Name a repository under {' or '.join(owners)}.",
                    code="hub_refused",
                )

    def push(self, folder: Path, progress: OnProgress) -> str:
        """Returns the repository's address."""
        repo = self._target.repo
        with self._online():
            url = self._api.create_repo(repo, private=self._target.private, exist_ok=True)
            # It may have been made, or made public, while the export was built.
            self._require_privacy()
        sizes = {path: path.stat().st_size for path in sorted(folder.iterdir())}
        additions, sent = [], 0
        for path, size in sizes.items():
            progress(sent / sum(sizes.values()), f"Pushing {path.name}")
            additions.append(CommitOperationAdd(path.name, path))
            with self._online():
                self._api.preupload_lfs_files(repo, additions[-1:], free_memory=False)
            sent += size
        progress(1, "Committing")
        with self._online():
            head = self._api.model_info(repo).sha
            held = self._api.list_repo_files(repo, revision=head)
            self._require_no_model(held)
            kept = set() if self._target.replace else {name for name in held if not _is_loaded(name)}
            operations: list[CommitOperationAdd | CommitOperationDelete]
            operations = [addition for addition in additions if addition.path_in_repo not in kept]
            if _CARD in kept and not (_OTHER_CARD in kept or self._is_pushed()):
                operations.append(CommitOperationAdd(_OTHER_CARD, folder / _CARD))
            operations += [
                CommitOperationDelete(name) for name in held if _is_loaded(name) and folder / name not in sizes
            ]
            # The hub refuses it if someone has pushed since we looked.
            self._api.create_commit(repo, operations, commit_message=self._title, parent_commit=head)
        return str(url)

    def _is_pushed(self) -> bool:
        return any(commit.title == self._title for commit in self._api.list_repo_commits(self._target.repo)[:1])

    def _require_no_model(self, held: list[str]) -> None:
        if (found := sorted(filter(_is_loaded, held))) and not (self._target.replace or self._is_pushed()):
            raise UserError(
                f"{self._target.repo} already holds a model ({', '.join(found[:3])}), which the push would replace. "
                "Name another repository, or set hub.replace to true.",
                code="hub_refused",
            )

    def _require_privacy(self) -> None:
        if self._target.private and not self._api.model_info(self._target.repo).private:
            raise UserError(
                f"{self._target.repo} is public, so the push would publish the weights. "
                "Set private: false to publish them, or name another repository.",
                code="hub_refused",
            )

    @contextmanager
    def _online(self) -> Iterator[None]:
        """The program runs with the hub offline, so that no loader fetches anything."""
        offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, False
        try:
            get_session().timeout = SILENCE_SECONDS
            yield
        except TuneyardError:
            raise
        except Exception as error:
            # Without its cause, whose text may hold the token or a signed address.
            raise self._explain(error) from None
        finally:
            constants.HF_HUB_OFFLINE = offline

    def _explain(self, error: Exception) -> TuneyardError:
        repo = self._target.repo
        refusal = next((cause for cause in (error, error.__cause__) if isinstance(cause, HfHubHTTPError)), None)
        status = refusal.response.status_code if refusal else None
        if refusal is None or status in (408, 409, 412, 429) or refusal.response.is_server_error:
            return UnavailableError(
                f"Hugging Face did not take {repo} ({f'HTTP {status}' if status else type(error).__name__}). "
                "Check the worker's network, and try again.",
                code="hub_unavailable",
            )
        if status == 401:
            return UserError(f"Hugging Face does not accept your token. {_SAVE_TOKEN}", code="hub_refused")
        said = (refusal.server_message or "").replace(self._token, "[hidden]")[:300].rstrip(". ")
        fix = (
            "Check that the repository is yours or your organisation's, and that your token may write to it."
            if status in (403, 404)
            else "Check the repository's settings and your storage quota, or export without a push."
        )
        answer = f"HTTP {status}: {said}" if said else f"HTTP {status}"
        return UserError(f"Hugging Face refused the push to {repo} ({answer}). {fix}", code="hub_refused")


def _is_loaded(name: str) -> bool:
    if "/" in name:
        return name.startswith("additional_chat_templates/")
    return any(fnmatch(name, pattern) for pattern in _LOADED_PATTERNS)
