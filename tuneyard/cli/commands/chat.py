"""`tuneyard chat`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuneyard.cli.connecting import connect
from tuneyard.cli.output import AsJson, echo_err, echo_json
from tuneyard.common.errors import TuneyardError, UserError
from tuneyard.common.terminal import printable

if TYPE_CHECKING:
    from tuneyard.client import Client


def chat(
    model: Annotated[str, typer.Argument(help="A job's id, a checkpoint's id, or a base model.")],
    prompt: Annotated[str | None, typer.Argument(help="Default: standard input, or a conversation.")] = None,
    system: Annotated[str | None, typer.Option(help="Instructions that come first.")] = None,
    images: Annotated[
        list[Path] | None, typer.Option("--image", help="An image for the first prompt. May be repeated.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 1,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 512,
    as_json: AsJson = False,
) -> None:
    """Talk to a model. The first reply waits for a device and for the model to load."""
    from tuneyard.client.images import image_parts, with_parts

    parts = image_parts(images or [])
    client, options = connect(), {"temperature": temperature, "max_completion_tokens": max_tokens}
    turns = [{"role": "system", "content": system}] if system else []
    if prompt is not None or not sys.stdin.isatty():
        if not (prompt := sys.stdin.read() if prompt is None else prompt).strip() and not parts:
            raise UserError("The prompt is empty. Give it after the model, or on standard input.")
        _ask(client, model, [*turns, with_parts({"role": "user", "content": prompt}, parts)], options, as_json)
        return None
    echo_err("Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            prompt = input("> ")
        except (EOFError, KeyboardInterrupt):
            return echo_err("")
        try:
            if prompt.strip():
                said = with_parts({"role": "user", "content": prompt}, parts)
                turns, parts = _ask(client, model, [*turns, said], options, as_json), []
        except KeyboardInterrupt:
            echo_err("")
        except TuneyardError as error:
            echo_err(f"Error: {error.message}")


def _ask(
    client: "Client", model: str, turns: list[dict[str, Any]], options: dict[str, Any], as_json: bool
) -> list[dict[str, Any]]:
    """The conversation with its reply."""
    reply = ""
    for piece in client.chat(model, turns, **options):
        reply += piece
        if not as_json:
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    if as_json:
        echo_json({"model": model, "reply": reply}, one_line=True)
    else:
        print()
    return [*turns, {"role": "assistant", "content": reply}]
