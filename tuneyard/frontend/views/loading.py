"""The commands that load a job's result or an export. They follow from a stored file, so they are fetched on demand."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from tuneyard.common.errors import TuneyardError
from tuneyard.frontend.views.base import member_page, show
from tuneyard.jobs.models import Checkpoint
from tuneyard.jobs.storage import checkpoints
from tuneyard.jobs.storage.stores import open_store
from tuneyard.platform.models import Membership
from tuneyard.spec.load_commands import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    MODELFILE,
    NEEDS_FP32,
    Commands,
    commands_for,
    gguf_commands,
    with_ollama,
)

_MAX_CONFIG_BYTES = 4 * 2**20
_FOLDER = "PATH_OF_THE_UNZIPPED_FOLDER"


@member_page
def of_job(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    return _show(request, actor, checkpoints.result_of(get_object_or_404(actor.team.jobs, pk=id)))


@member_page
def of_export(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    return _show(request, actor, checkpoints.result_of(get_object_or_404(actor.team.exports, pk=id)))


def _show(request: HttpRequest, actor: Membership, result: Checkpoint | None) -> HttpResponse:
    files = result.manifest.files if result else []
    if result and (gguf := next((file for file in files if file.name.endswith(".gguf")), None)):
        return _show_commands(request, actor, result, gguf_commands(gguf.name, _FOLDER))
    config = next((file for file in files if file.name in (ADAPTER_CONFIG, MODEL_CONFIG)), None)
    if not result or not config or config.size > _MAX_CONFIG_BYTES:
        return show(request, actor, "parts/loading.html", problem="There are no stored weights with a config to load.")
    try:
        content = open_store(result.work.storage.bucket).read(f"{result.prefix}/{config.name}", 0, config.size)
    except TuneyardError as error:
        return show(request, actor, "parts/loading.html", problem=error.message)
    commands = commands_for(config.name, content, _FOLDER, has_tuned_base=bool(checkpoints.tuned_base(result)))
    return _show_commands(request, actor, result, commands)


def _show_commands(request: HttpRequest, actor: Membership, result: Checkpoint, commands: Commands) -> HttpResponse:
    if any(file.name == MODELFILE for file in result.manifest.files):
        commands = with_ollama(commands, _FOLDER, result.work.name)
    return show(request, actor, "parts/loading.html", commands=commands, needs_fp32=NEEDS_FP32)
