"""The commands of `tuneyard datasets` for one that a teacher writes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuneyard.cli.commands.train import Overrides
from tuneyard.cli.connecting import Server, known_server, some_server
from tuneyard.cli.given import DATA_HELP, SPLIT_HELP, given_data, given_rewards, storage_beside
from tuneyard.cli.output import INTERRUPTED, AsJson, Yes, echo, echo_dataset, echo_err, echo_json
from tuneyard.common.errors import UserError

if TYPE_CHECKING:
    from tuneyard.spec.api import Dataset

DatasetId = Annotated[str, typer.Argument(metavar="DATASET", help="Its id.")]
MinScore = Annotated[float | None, typer.Option(help="The lowest sum of the rewards that is kept.")]
Detach = Annotated[bool, typer.Option("--detach", help="Do not wait for it.")]


def generate(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help=f"The prompts. {DATA_HELP}")],
    overrides: Overrides = None,
    model: Annotated[
        str | None, typer.Option(help="The teacher: a base model, job, checkpoint or endpoint, or its name at --url.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Of an OpenAI-style server. The prompts are sent there.")] = None,
    key_file: Annotated[
        Path | None, typer.Option("--api-key-file", help="Holds the teacher's key. Default: $TUNEYARD_TEACHER_API_KEY.")
    ] = None,
    split: Annotated[str | None, typer.Option(help=SPLIT_HELP)] = None,
    system_prompt: Annotated[str | None, typer.Option(help="For the teacher. It is not in the new rows.")] = None,
    reward: Annotated[list[str] | None, typer.Option(help="A reward's type or its JSON, to filter by.")] = None,
    min_score: MinScore = None,
    samples: Annotated[int | None, typer.Option(help="Replies to each prompt.")] = None,
    max_rows: Annotated[int | None, typer.Option(help="The most prompts, drawn at random.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    name: Annotated[str | None, typer.Option(help="Default: the data's and the teacher's names.")] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="A YAML file of settings.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Stop after the cost.")] = False,
    yes: Yes = False,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Have a teacher answer a dataset's prompts, as a new dataset. Shows the cost first, and exits as `watch` does."""
    from tuneyard.cli.files.teacher_file import read_teacher

    flags = {"model": model, "url": url, "name": name, "system_prompt": system_prompt, "min_score": min_score}
    limits = {"samples": samples, "max_rows": max_rows, "max_tokens": max_tokens}
    rewards = {"rewards": given_rewards(reward, "--reward") if reward else None}
    settings = read_teacher(file, flags | limits | rewards, overrides, key_file)
    with some_server() as server:
        _require_staying(server, detach)
        client, local = server.client, [] if settings.get("url") else [settings["model"]]
        if isinstance(source := given_data(client, dataset, split, local), dict):
            source = client.fetch(**source, storage=storage_beside(client, local))
        cost = client.estimate_dataset(source, **settings)
        if not client.dataset(source).valid:
            echo_err("These rows cannot be trained on as they are, but a teacher needs only their prompts.")
        if dry_run:
            return echo_json(cost) if as_json else echo(cost.summary)
        echo_err(cost.summary)
        if not yes:
            typer.confirm("Go on?", abort=True, err=True)
        found = client.generate_dataset(source, wait=False, **settings)
        echo_err(f"Started {found.id}: {client.url}/datasets/{found.id}")
        return _follow(server, found, as_json, detach)


def watch(dataset: DatasetId, as_json: AsJson = False) -> None:
    """Wait until a dataset is written and checked. Exits with 1 if it cannot be trained on."""
    _follow(server := known_server(), server.client.dataset(dataset), as_json)


def stop(dataset: DatasetId, as_json: AsJson = False) -> None:
    """Ask the teacher no more, and make the dataset from the replies so far. Exits as `watch` does."""
    _follow(server := known_server(), server.client.stop_dataset(dataset, wait=False), as_json)


def resume(
    dataset: DatasetId,
    new_key: Annotated[
        bool, typer.Option("--new-key", help="Give its teacher the key in $TUNEYARD_TEACHER_API_KEY.")
    ] = False,
    key_file: Annotated[Path | None, typer.Option("--api-key-file", help="Or the key in this file.")] = None,
    min_score: MinScore = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Go on with a teacher's dataset that has failed. No reply is asked for twice. Exits as `watch` does."""
    from tuneyard.cli.files.teacher_file import KEY_VARIABLE, read_key

    # Only on request: the variable may hold the key of another server than this dataset's.
    key = read_key(key_file) if new_key or key_file else None
    if new_key and not key:
        raise UserError(f"{KEY_VARIABLE} is not set. Put the new key in it, or give --api-key-file.")
    _require_staying(server := known_server(), detach)
    found = server.client.resume_dataset(dataset, api_key=key, min_score=min_score, wait=False)
    _follow(server, found, as_json, detach)


def _require_staying(server: Server, detach: bool) -> None:
    if detach and server.ends_with_command:
        raise UserError("--detach needs a server that stays. Run `tuneyard up` first, or `tuneyard login`.")


def _follow(server: Server, found: "Dataset", as_json: bool, detach: bool = False) -> None:
    try:
        found = found if detach else server.client.wait_for_dataset(found)
    except KeyboardInterrupt:
        goes_on = "goes on when this server next runs" if server.ends_with_command else "goes on"
        echo_err("", f"It {goes_on}. To follow it: tuneyard datasets watch {found.id}")
        if found.origin:
            echo_err(f"To end it, and keep the replies so far: tuneyard datasets stop {found.id}")
        raise typer.Exit(INTERRUPTED) from None
    echo_dataset(found, as_json)
    raise typer.Exit(found.status == "invalid")
