"""An evaluation of rows that share a system prompt, against batched `transformers.generate`.

    python -m benchmarks.evaluation --rows-file intents.csv

Each side runs in a fresh process, and is timed from the model's folder to its last reply, without its imports. Ours is
the worker's whole program, which also saves and scores the replies. `generate` gets the prompts in order of length, at
each batch size, and the quickest size counts. Exits with 1 when a target is missed.
"""

import argparse
import csv
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.models import smollm2_folder
from benchmarks.options import model_folder, positive
from benchmarks.report import Report
from benchmarks.runner import in_fresh_process
from tuneyard.data.evaluation.questions import AnswerKey, Example, task_for
from tuneyard.data.generation import Generated
from tuneyard.spec.generation import REPLIES, Answerer, EvaluationTask
from tuneyard.spec.rewards import read_rewards
from tuneyard.spec.workfolder import WorkFolder

LEAST_SPEEDUP = 3
# Batches round differently, which can turn a near tie. In bf16 it often does.
LEAST_SAME_FP32, LEAST_SAME_BF16 = 0.99, 0.8
_INSTRUCTION = "You sort the messages that a bank's customers send. Reply with one of these labels and nothing else:"
_TOPICS = ("card", "transfer", "refund", "cash withdrawal", "top-up")
_FAULTS = ("is late", "was declined")

Timed = tuple[float, list[list[int]]]
"""Seconds, and each row's reply with its stop token."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.evaluation", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", type=model_folder, metavar="FOLDER", help="default: SmolLM2-135M-Instruct")
    parser.add_argument("--rows-file", type=Path, metavar="FILE", help="a CSV of text, label; default: generated rows")
    parser.add_argument("--rows", type=positive, default=500)
    parser.add_argument(
        "--max-tokens", type=positive, default=16, help="of a reply; an evaluation's default for labels"
    )
    parser.add_argument("--batch-sizes", type=positive, nargs="+", default=[16, 32, 64, 128], help="for `generate`")
    parser.add_argument("--repeats", type=positive, default=1)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def labelled_rows(file: Path | None, count: int) -> tuple[list[tuple[str, str]], str]:
    """Texts with their labels, and a system prompt that lists all labels."""
    if file:
        with file.open(newline="", encoding="utf-8") as opened:
            rows = [(text, label) for text, label, *_ in csv.reader(opened)][1:]
    else:
        kinds = [(topic, fault) for topic in _TOPICS for fault in _FAULTS] * count
        rows = [
            (f"My {topic} of {number} pounds {fault}.{' Please help.' * (number % 3)}", f"{topic} {fault}")
            for number, (topic, fault) in enumerate(kinds)
        ]
    labels = ", ".join(sorted({label for _, label in rows}))
    system = f"{_INSTRUCTION} {labels}."
    return random.Random(0).sample(rows, min(count, len(rows))), system


def device_of(cpu: bool) -> tuple[bool, str]:
    from tuneyard.training.runtime.hardware import Hardware, has_accelerator

    hardware = Hardware.detect(cpu or not has_accelerator())
    return hardware.cpu, hardware.precision


def time_ours(model: Path, rows: list[tuple[str, str]], system: str, max_tokens: int, cpu: bool) -> Timed:
    import tuneyard.training.evaluation.side_by_side  # noqa: F401
    from tuneyard.training.runtime.process import StopSwitch
    from tuneyard.training.runtime.program import run

    _import_model(model)
    turns = ([{"role": "user", "content": text}, {"role": "assistant", "content": label}] for text, label in rows)
    examples = [Example(line, {"messages": messages}) for line, messages in enumerate(turns, 1)]
    task = task_for(examples, read_rewards([{"type": "exact_match"}]), is_preferred=False)
    prompts, questions = zip(*(example.as_question(task) for example in examples), strict=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = WorkFolder(Path(scratch))
        (folder.root / "prompts").write_text("".join(f"{prompt.model_dump_json()}\n" for prompt in prompts))
        (folder.root / "key").write_text(AnswerKey(task=task, questions=list(questions)).model_dump_json())
        answerer = Answerer(place=0, name="Base", system_prompt=system, max_tokens=max_tokens)
        files = {"model_path": model, "prompts": "prompts", "answer_key": "key"}
        folder.task.write_text(EvaluationTask(answerers=[answerer], model_count=1, cpu=cpu, **files).model_dump_json())

        began = time.perf_counter()
        if failure := run(folder, StopSwitch(folder)).failure:
            raise RuntimeError(failure.traceback)
        seconds = time.perf_counter() - began
        lines = (folder.result / REPLIES).read_bytes().splitlines()
    return seconds, [list(Generated.model_validate_json(line).reply.token_ids) for line in lines]


def time_generate(
    model: Path, rows: list[tuple[str, str]], system: str, max_tokens: int, cpu: bool, size: int
) -> Timed:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tuneyard.training.runtime.hardware import Hardware
    from tuneyard.training.runtime.quiet import quieten_libraries

    quieten_libraries()
    _import_model(model)
    hardware, began = Hardware.detect(cpu), time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    loaded = AutoModelForCausalLM.from_pretrained(
        model, dtype=hardware.dtype, device_map={"": hardware.device}, use_kernels=False
    )
    stops = stops if isinstance(stops := loaded.generation_config.eos_token_id, list) else [stops]
    chats = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text, _ in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    order, replies = sorted(range(len(rows)), key=lambda index: len(prompts[index])), {}
    for start in range(0, len(order), size):
        some = order[start : start + size]
        batch = tokenizer.pad({"input_ids": [prompts[index] for index in some]}, return_tensors="pt").to(
            hardware.device
        )
        written = loaded.generate(**batch, do_sample=False, repetition_penalty=1.0, max_new_tokens=max_tokens)
        for index, tokens in zip(some, written[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
            replies[index] = tokens[: next((place + 1 for place, token in enumerate(tokens) if token in stops), None)]
    return time.perf_counter() - began, [replies[index] for index in range(len(rows))]


def _import_model(model: Path) -> None:
    """transformers imports a model's code at its first use."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(model))]


def main() -> None:
    options = parse_arguments()
    model, (rows, system) = options.model or smollm2_folder(), labelled_rows(options.rows_file, options.rows)
    cpu, precision = in_fresh_process(device_of, options.cpu)
    setup = {"model": str(model), "rows": len(rows), "system_prompt": system, "max_tokens": options.max_tokens}
    report = Report(options.json, **setup, device="CPU" if cpu else "GPU", precision=precision, cores=os.cpu_count())

    def measure(side: str, function: Callable[..., Timed], *more: int) -> Timed:
        arguments = model, rows, system, options.max_tokens, cpu, *more
        runs = [in_fresh_process(function, *arguments) for _ in range(options.repeats)]
        seconds = median(seconds for seconds, _ in runs)
        report.add("sides", f"{side:24} {seconds:8.1f} s {len(rows) / seconds:8.1f} rows/s", side=side, seconds=seconds)
        return seconds, runs[0][1]

    ours, our_replies = measure("ours", time_ours)
    theirs = {size: measure(f"generate, batches of {size}", time_generate, size) for size in options.batch_sizes}
    best = min(theirs, key=lambda size: theirs[size][0])
    seconds, replies = theirs[best]
    same = sum(one == other for one, other in zip(our_replies, replies, strict=True)) / len(rows)
    report.target(f"speed against generate in batches of {best}", seconds / ours, "at least", LEAST_SPEEDUP)
    least = LEAST_SAME_FP32 if precision == "fp32" else LEAST_SAME_BF16
    report.target("equal work: replies with the same tokens", same, "at least", least, "%")
    report.finish()


if __name__ == "__main__":
    main()
