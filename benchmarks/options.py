"""Command-line options that the benchmarks share."""

import argparse
from pathlib import Path


def make_parser(
    module: str, description: str | None, model: str = "SmolLM2-135M-Instruct", takes_rows: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--model", type=model_folder, metavar="FOLDER", help=f"default: {model}")
    if takes_rows:
        parser.add_argument("--gsm8k", type=Path, metavar="FILE", help="GSM8K as JSONL; default: generated rows")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they arrive")
    return parser


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def model_folder(text: str) -> Path:
    if not Path(text, "config.json").is_file():
        raise argparse.ArgumentTypeError(f"{text} has no config.json")
    return Path(text).absolute()
