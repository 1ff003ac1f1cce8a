"""Whether a user may read a hub model. The server asks at submission, and a worker before it uses its cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from tuneyard.spec.errors import FieldError, TuneyardError, UnavailableError

HUB_TIMEOUT_SECONDS = 20


def hub_credential(token: str | None) -> str | Literal[False]:
    """With None, the hub's client would fall back to the operator's own token."""
    return token or False


@contextmanager
def explained_hub_errors(model: str, token: str | None) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        yield
    except TuneyardError:
        raise
    except HFValidationError:
        raise FieldError("model", f"'{model}' is not a Hugging Face model id. Write it as OWNER/NAME.") from None
    except Exception as error:
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if status not in (401, 403, 404):
            message = f"Could not get {model} from Hugging Face ({type(error).__name__}: {str(error)[:200]})."
            raise UnavailableError(f"{message} Check the network and the disk, and try again.") from error
        fix = "check that your saved token may read it" if token else "save a Hugging Face token on your account page"
        raise FieldError(
            "model",
            f"Hugging Face refused {model} (HTTP {status}). Check the spelling. "
            f"If the model is gated or private, accept its terms on its page and {fix}.",
            code="model_refused",
        ) from None


def check_access(model: str, revision: str, token: str | None) -> None:
    """Anyone can read a gated model's listing, so this asks for one of its files."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with explained_hub_errors(model, token):
        url = hf_hub_url(model, "config.json", revision=revision)
        get_hf_file_metadata(url, token=hub_credential(token), timeout=HUB_TIMEOUT_SECONDS)
