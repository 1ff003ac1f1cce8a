"""`tuneyard eval` and `tuneyard evaluations`"""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tuneyard.cli.connecting import connect, some_server
from tuneyard.cli.given import DATA_HELP, SPLIT_HELP, given_data, given_environment, given_rewards
from tuneyard.cli.output import (
    INTERRUPTED,
    AsJson,
    Limit,
    Yes,
    brief,
    echo,
    echo_err,
    echo_json,
    exit_as,
    list_by_default,
    moment,
    table,
)
from tuneyard.common.errors import UserError

if TYPE_CHECKING:
    from tuneyard.client import Client
    from tuneyard.spec.api import Evaluation

app = typer.Typer(help="The team's evaluations. `tuneyard eval` starts one.")
EvaluationId = Annotated[str, typer.Argument(metavar="EVALUATION_ID")]


def evaluate(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Base models, and ids of jobs or checkpoints.")
    ],
    dataset: Annotated[str, typer.Option(help=DATA_HELP)],
    split: Annotated[str | None, typer.Option(help=SPLIT_HELP)] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="A reward's type or its JSON, or loss. Default: chosen from the data.")
    ] = None,
    environment: Annotated[
        str | None, typer.Option(help="A Python file with a class, an OpenEnv server's URL, or its settings as JSON.")
    ] = None,
    system_prompt: Annotated[str | None, typer.Option(help="For every model.")] = None,
    base_prompt: Annotated[str | None, typer.Option(help="A system prompt for the base models alone.")] = None,
    max_rows: Annotated[int | None, typer.Option(help="Drawn at random from a larger dataset.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    include_trained: Annotated[bool, typer.Option("--include-trained", help="Keep rows that were trained on.")] = False,
    gpu_type: Annotated[str | None, typer.Option(help="Default: the one with the most memory.")] = None,
    name: Annotated[str | None, typer.Option(help="Default: the models' and the data's names.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Submit it, and do not wait for it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Score models on a dataset, side by side. Exits as `tuneyard jobs watch` does."""
    is_tuned = [model.startswith(("job_", "ckpt_", "ft:")) for model in models]
    if base_prompt and all(is_tuned):
        raise UserError("--base-prompt is for base models, and none is given. Add one, or use --system-prompt.")
    asked = [
        {"model": model, "system_prompt": None if tuned else base_prompt}
        for model, tuned in zip(models, is_tuned, strict=True)
    ]
    settings: dict[str, Any] = {"models": asked, "metrics": _metrics(metric), "name": name}
    settings |= {"system_prompt": system_prompt, "environment": environment and given_environment(environment)}
    limits = {"max_rows": max_rows, "max_tokens": max_tokens, "include_trained": include_trained}
    spec = {key: value for key, value in (settings | limits).items() if value is not None}
    with some_server() as server:
        client = server.client
        if detach and server.ends_with_command:
            raise UserError("--detach needs a server that stays. Run `tuneyard up` first, or `tuneyard login`.")
        data = given_data(client, dataset, split, models)
        found = client.submit_evaluation(spec, dataset=data, resources={"gpu_type": gpu_type})
        try:
            found = found if detach else client.wait_for_evaluation(found, check=False)
        except KeyboardInterrupt:
            echo_err("", f"{found.id} stays on the server. To end it: tuneyard evaluations cancel {found.id}")
            raise typer.Exit(INTERRUPTED) from None
        _report(client, found, as_json)
    raise exit_as(found)


def _metrics(given: list[str] | None) -> list[Any] | None:
    if not given or given == ["loss"]:
        return [] if given else None
    return given_rewards(given, "--metric")


def _report(client: "Client", found: "Evaluation", as_json: bool) -> None:
    from tuneyard.client.progress import evaluation_progress
    from tuneyard.spec.verdict_text import score_text

    if as_json:
        return echo_json(found)
    echo(f"{found.id}  {found.name}", *filter(None, [found.summary or evaluation_progress(found)[1], found.certainty]))
    if found.results:
        names = sorted(found.results[0].scores, key=lambda name: name != found.metric)
        scores = ([one.name, *(score_text(one.scores[name], name) for name in names)] for one in found.results)
        table(["MODEL", *map(str.upper, names)], scores, "")
    echo_err(*(f"note: {note}" for note in found.notes), *([found.error.message] if found.error else []))
    return echo(f"{client.url}/evaluations/{found.id}")


@app.command("list")
def list_evaluations(limit: Limit = 20, as_json: AsJson = False) -> None:
    """List the team's evaluations, newest first."""
    found = list(islice(connect().evaluations(), limit))
    if as_json:
        return echo_json(found)
    listed = ((one.id, one.status, moment(one.created_at), one.name) for one in found)
    return table(["ID", "STATUS", "SUBMITTED", "NAME"], listed, "There are no evaluations. Start one: tuneyard eval")


list_by_default(app, list_evaluations)


@app.command()
def show(evaluation: EvaluationId, as_json: AsJson = False) -> None:
    """Show an evaluation's progress, or its scores."""
    _report(client := connect(), client.evaluation(evaluation), as_json)


@app.command()
def rows(
    evaluation: EvaluationId,
    show: Annotated[Literal["all", "different", "wrong"], typer.Option(help="Which rows.")] = "all",
    as_json: AsJson = False,
) -> None:
    """List an evaluation's rows, with each model's reply."""
    found = (client := connect()).evaluation_rows(evaluation, show)
    if as_json:
        return echo_json(found)
    names = [model.name for model in client.evaluation(evaluation).models]
    cells = ((row.line, *map(brief, [row.prompt, row.reference, *(one.text for one in row.replies)])) for row in found)
    none_yet = "There are no rows. An evaluation has rows once it has succeeded."
    empty = none_yet if show == "all" else f"There are no {show} rows."
    return table(["LINE", "PROMPT", "EXPECTED", *names], cells, empty)


@app.command()
def cancel(evaluation: EvaluationId, as_json: AsJson = False) -> None:
    """End an evaluation now, with no scores."""
    _report(client := connect(), client.cancel_evaluation(evaluation), as_json)


@app.command()
def delete(evaluation: EvaluationId, yes: Yes = False) -> None:
    """Delete an evaluation that has ended, with its rows."""
    found = (client := connect()).evaluation(evaluation)
    if not yes:
        typer.confirm(f"Delete {found.id}, with its scores and replies?", abort=True, err=True)
    client.delete_evaluation(found)
    echo(f"Deleted {found.id}.")
