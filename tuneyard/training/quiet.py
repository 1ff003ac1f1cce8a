"""What this process prints becomes a log that users read."""

import logging
import warnings

import transformers


def quieten_libraries() -> None:
    """Their warnings are advice on settings that are ours."""
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("trl", "accelerate"):
        logging.getLogger(name).setLevel(logging.ERROR)
