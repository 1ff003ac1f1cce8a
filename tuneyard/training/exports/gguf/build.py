"""A GGUF export from start to end: convert to f16, check, quantise, and measure what that cost."""

import gc
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tuneyard.common.llama_cpp import require_llama_cpp
from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.gguf import QuantizedScore, gguf_name
from tuneyard.training.checkpoints.weights import read_config
from tuneyard.training.exports.adapters import attach
from tuneyard.training.exports.capacity import require_room
from tuneyard.training.exports.check import Built, Comparison, Probe, distance, require_numbers
from tuneyard.training.exports.gguf import check, llama_cpp
from tuneyard.training.exports.gguf.vocabulary import Vocabulary
from tuneyard.training.exports.gguf.weights import GgufModel, require_convertible
from tuneyard.training.exports.loading import load_whole
from tuneyard.training.exports.modelfile import write_modelfile
from tuneyard.training.exports.request import OnProgress, Request, within
from tuneyard.training.runtime.failures import explain
from tuneyard.training.runtime.process import StopRequestedError

_CHECKED_TOKENS = 512
_NOT_SCORED = "The file has no task score."


def build_gguf(request: Request, folder: Path, progress: OnProgress) -> Built:
    require_convertible(read_config(request.weights))
    require_llama_cpp()
    require_room(request, torch.float32, folder)
    renderer, options, quantization = Renderer.load(request.model_path), request.template_options, request.quantization
    probe, target, notes = Probe(renderer, options), folder / gguf_name(quantization), []

    def stage(share: float, doing: str) -> llama_cpp.Waiting:
        progress(share, doing)
        return lambda: progress(share, doing)

    with TemporaryDirectory(dir=folder) as scratch:
        stage(0, "Converting the tokenizer")
        vocabulary = Vocabulary.of(renderer, options, Path(scratch))
        stage(0.05, "Running the base model")
        untuned = probe.outputs(load_whole(request.start))
        gc.collect()
        unquantised = target if quantization == "f16" else Path(scratch, gguf_name("f16"))
        expected, adapted = _write_f16(request, unquantised, probe, vocabulary, within(progress, 0.1, 0.35))
        gc.collect()

        with llama_cpp.serving(unquantised, _CHECKED_TOKENS, stage(0.35, "Checking it in llama.cpp")) as server:
            check.require_same_chat(server, renderer, options)
            if not check.shows_tools_alike(server, renderer, options):
                notes.append("llama.cpp writes tools into the prompt in another way than training did.")
            if (difference := check.difference(server, probe.tokens, expected)) > check.MOST_IN_F16:
                raise check.differs(f"a token's log-probability differs from its sources' by {difference:.2g}")
        if target != unquantised:
            llama_cpp.quantize(unquantised, target, quantization, stage(0.45, f"Quantising to {quantization}"))
            with llama_cpp.serving(target, _CHECKED_TOKENS, stage(0.5, "Checking the quantised file")) as server:
                difference = check.difference(server, probe.tokens, expected)
        files = list(dict.fromkeys([unquantised, target]))
        score, remarks = _score(request, renderer, files, within(progress, 0.55, 1))

    comparison = Comparison(difference, change=distance(expected, untuned))
    if difference > comparison.change:
        remarks.append(
            f"Rounding moved a token's log-probability by {difference:.2g}, and training by only "
            f"{comparison.change:.2g}, so what was learned may be lost. {_finer(quantization)}"
        )
    write_modelfile(folder, f"./{target.name}", renderer, request, adds_bos=vocabulary.adds_bos)
    return Built(comparison, quantization, adapted, notes=notes + remarks, score=score)


def _score(
    request: Request, renderer: Renderer, files: list[Path], progress: OnProgress
) -> tuple[QuantizedScore | None, list[str]]:
    """A fault in the task's rows or rewards costs the score, and not the export."""
    if request.job is None:
        return None, [f"{_NOT_SCORED} That needs one job as the source, with its data and its starting weights."]
    # Imported here, since it brings the trainers, which take seconds.
    from tuneyard.training.exports.gguf.task_score import score_files

    try:
        return score_files(*request.job, renderer, files, progress)
    except StopRequestedError:
        raise
    except Exception as error:
        traceback.print_exc()
        return None, [f"{_NOT_SCORED} {explain(error).message}"]


def _finer(quantization: str) -> str:
    return "Serve the adapter, or a merged model." if quantization == "f16" else "Export it with a finer quantization."


def _write_f16(
    request: Request, path: Path, probe: Probe, vocabulary: Vocabulary, progress: OnProgress
) -> tuple[torch.Tensor, list[str]]:
    """Returns the outputs of the sources as they are, and the weights that adapters change."""
    progress(0, "Running the tuned model")
    model = load_whole(request.weights)
    converted = GgufModel(model)
    tuned, layers = attach(model, request.adapters) if request.adapters else (model, {})
    expected = probe.outputs(tuned)
    require_numbers(expected)
    converted.write(path, request.title, layers, vocabulary, within(progress, 0.3, 1))
    return expected, list(layers)
