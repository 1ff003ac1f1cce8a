"""The list of datasets, and the dataset page: its problems, how it is read, and its tokens."""

from typing import Any

from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRefresh

from tuneyard.common.errors import TuneyardError
from tuneyard.common.schema import parse
from tuneyard.data.examples import EXAMPLES
from tuneyard.data.images.store import images_of
from tuneyard.frontend.settings_form import Control, as_list, controls, nested
from tuneyard.frontend.views.base import member_page, page_of, show, viewer_page
from tuneyard.jobs.datasets import catalog, create, rows
from tuneyard.jobs.distillation.describe import origin_of, progress_of
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.history.search import named
from tuneyard.jobs.models import Dataset, JobInput
from tuneyard.jobs.submit import previews
from tuneyard.jobs.submit.base_models import folder_models
from tuneyard.jobs.submit.model_templates import TEMPLATES
from tuneyard.platform.models import Membership
from tuneyard.spec.api import Origin
from tuneyard.spec.dataset import Columns, ReadOptions, Templates
from tuneyard.spec.distillation import Resumption
from tuneyard.spec.methods import METHODS

_LISTED_USES = 5
_FILE_QUESTIONS = ("encoding", "header", "sheet", "files", "sample_by", "fetch_images")


def _datasets(actor: Membership) -> QuerySet[Dataset]:
    return actor.team.datasets.select_related("storage", "reading", "distillation", "made_by")


def _dataset(actor: Membership, id: str) -> Dataset:
    return get_object_or_404(_datasets(actor), pk=id)


def _making(actor: Membership, dataset: Dataset) -> dict[str, Any]:
    """How far it has come, and for a teacher's dataset where its rows come from."""
    origin = origin_of(dataset)
    source = actor.team.datasets.filter(pk=dataset.distillation.source_id).first() if origin else None
    return {"dataset": dataset, "progress": progress_of(dataset), "origin": origin, "source": source}


def _resume_controls(origin: Origin | None) -> list[Control]:
    spec = origin.spec if origin else {}
    applying = [name for name, needs in (("api_key", "url"), ("min_score", "rewards")) if spec.get(needs)]
    return controls(Resumption, "resume", only=applying)


def _asked_use(request: HttpRequest, dataset: Dataset) -> JobInput | None:
    """The input of the job named in the URL.

    That job may have read the rows with other options than the dataset has now.
    """
    job_id = storable(request.GET.get("job", ""))
    return dataset.uses.select_related("job__model", "reading").filter(job=job_id).first() if job_id else None


@member_page
def dataset_list(request: HttpRequest, actor: Membership) -> HttpResponse:
    datasets = _datasets(actor).order_by("-created_at")
    if search := storable(request.GET.get("q", "")).strip():
        datasets = datasets.filter(named(search, "data"))
    page = page_of(request, datasets)
    is_live = any(dataset.status == Dataset.Status.VALIDATING for dataset in page)
    storages = actor.team.storages.order_by("created_at")
    shown = {"page": page, "listed": [(dataset, progress_of(dataset)) for dataset in page], "is_live": is_live}
    return show(request, actor, "datasets/list.html", **shown, storages=storages, search=search)


@member_page
def dataset_page(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    dataset = _dataset(actor, id)
    making = _making(actor, dataset)
    if dataset.purpose != Dataset.Purpose.ROWS:
        return show(request, actor, "datasets/batch_file.html", **making)
    options = dataset.options
    templates = {item.label: item for item in controls(Templates, "templates", values=options.get("templates"))}
    columns = controls(Columns, "columns", values=options.get("columns"))
    models = [version.name for version in folder_models()] + [template.hub_id for template in TEMPLATES]
    uses = list(dataset.uses.select_related("job__model").order_by("-pk")[:_LISTED_USES])
    asked = _asked_use(request, dataset)
    likely = asked or next(iter(uses), None)
    errors = " ".join(problem.message for problem in dataset.report.problems if problem.level == "error")
    # The options that an error asks for, or that answered one, come first.
    in_question = [name for name in _FILE_QUESTIONS if f"`{name}`" in errors or name in options]
    return show(
        request,
        actor,
        "datasets/page.html",
        **making,
        resume_controls=_resume_controls(making["origin"]),
        report=dataset.report,
        built_in=catalog.find_built_in(dataset.hub["hub"]) if dataset.hub else None,
        parts=[(column, templates.get(column.label)) for column in columns],
        ignore=controls(ReadOptions, only=["ignore"], values=options)[0],
        asked_controls=controls(ReadOptions, only=in_question, values=options),
        file_controls=controls(ReadOptions, without=["columns", "templates", "ignore", *in_question], values=options),
        models=models,
        model=request.GET.get("model") or (likely.job.model.name if likely else ""),
        asked_use=asked,
        uses=uses,
        other_storages=actor.team.storages.exclude(region=dataset.storage.region_id),
    )


@member_page
def progress(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    dataset = _dataset(actor, id)
    if dataset.status != Dataset.Status.VALIDATING:
        return HttpResponseClientRefresh()
    return show(request, actor, "datasets/progress.html", **_making(actor, dataset))


def _options(posted: QueryDict) -> ReadOptions:
    given = nested(posted, ReadOptions.model_fields, verbatim=["templates", "delimiter", "columns"])
    return parse(ReadOptions, given | {"ignore": as_list(posted.get("ignore", ""))})


@require_POST
@viewer_page
def preview(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    try:
        options = _options(request.POST)
        found = rows.preview_with(_dataset(actor, id), options)
    except TuneyardError as error:
        return show(request, actor, "parts/error.html", error=error)
    illustrated = [(row, list(map(found.thumbnails.get, images_of(row)))) for row in found.rows if found.thumbnails]
    return show(
        request, actor, "datasets/preview.html", preview=found, illustrated=illustrated, encoding=options.encoding
    )


@require_POST
@member_page
def read_again(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    try:
        # Rows that go bad under the new options must be seen before they are skipped.
        create.read_again(_dataset(actor, id), create.ReadSettings(options=_options(request.POST)))
    except TuneyardError as error:
        return show(request, actor, "parts/error.html", error=error)
    return HttpResponseClientRefresh()


@member_page
def tokens(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    dataset = _dataset(actor, id)
    if (use := _asked_use(request, dataset)) and use.reading:
        dataset.reading = use.reading  # For this answer only: it is never saved.
    try:
        query = parse(previews.TokenQuery, nested(request.GET, previews.TokenQuery.model_fields))
        viewed = previews.view_tokens(actor, dataset, query)
    except TuneyardError as error:
        return show(request, actor, "parts/error.html", error=error)
    replies = METHODS[query.method or dataset.report.method or "sft"].replies
    label = viewed.row.row.get("label") if replies else None
    return show(
        request, actor, "datasets/tokens.html", dataset=dataset, viewed=viewed, is_pair=len(replies) == 2, label=label
    )


def example(request: HttpRequest, name: str) -> HttpResponse:
    if name not in EXAMPLES:
        raise Http404
    headers = {"Content-Disposition": content_disposition_header(True, name)}
    return HttpResponse(EXAMPLES[name].read_bytes(), content_type="application/jsonl", headers=headers)
