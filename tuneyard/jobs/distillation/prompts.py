"""The requests that a teacher is sent, each with what its row will be made of."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from tuneyard.common.errors import UserError
from tuneyard.common.schema import Json
from tuneyard.data.evaluation.questions import Example
from tuneyard.data.evaluation.selection import in_random_order
from tuneyard.data.evaluation.tasks import Task
from tuneyard.data.generation import with_system
from tuneyard.data.images.store import images_of
from tuneyard.data.rendering.chat_template import Messages
from tuneyard.jobs.batches.requests import Request
from tuneyard.jobs.generations import inputs
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.models import Distillation, Generation
from tuneyard.jobs.validation_queue.claims import Progress, within
from tuneyard.rewards.scorer import Scorer, needs_answer
from tuneyard.spec.distillation import DistillationSpec, Yield


def of_batch(work: Generation, folder: Path, progress: Progress) -> Iterator[Request]:
    return requests_for(Distillation.objects.get(dataset__made_by=work), folder, progress)


def requests_for(making: Distillation, folder: Path, progress: Progress) -> Iterator[Request]:
    """In a random order, so that those answered before a stop are a fair sample. It saves their count at its end."""
    spec, source = making.spec, making.source
    if source is None:
        raise UserError(f"{making.source_name} has been deleted. Start again from another dataset.")
    reading = inputs.reading_for(
        source,
        making.source_options,
        spec.rewards,
        within(progress, 0, 0.2),
        skip_bad_rows=source.skip_bad_rows,
        needs_replies=needs_answer(spec.rewards),
    )
    wanted, seen = min(spec.max_rows or reading.report.valid, reading.report.valid), set[bytes]()
    left_out, example_error = Counter({"the row is bad": reading.report.rows - reading.report.valid}), ""
    # Not entered, so that its process starts only if an answer is more than a plain number.
    with closing(Scorer(spec.rewards)) as scorer:
        for example in in_random_order(inputs.stored_rows(reading, folder), lambda why, _: left_out.update([why])):
            if len(seen) == wanted:
                break
            progress(0.2 + 0.8 * len(seen) / wanted)
            if images_of(example.row):
                left_out["the row has an image, which a teacher is not sent"] += 1
            elif (request := request_for(spec, example)) is None:
                left_out["the row is plain text"] += 1
            elif (digest := hashlib.sha256(json.dumps(request.kept["asked"]).encode()).digest()) in seen:
                left_out["another row has the same prompt"] += 1
            elif reason := scorer.unreadable([request.kept["row"]])[0]:
                left_out["the rewards cannot check a reply"] += 1
                example_error = example_error or f"Line {example.line}: {reason}"
            else:
                seen.add(digest)
                yield request
    if not seen:
        why = f"{left_out.most_common(1)[0][0]}. {example_error}".strip()
        raise UserError(f"No row of {source.name} has a prompt for the teacher, since {why}", code="no_rows")
    making.counts = storable(Yield(prompts=len(seen), left_out=+left_out, example=example_error).model_dump())
    making.row.update(counts=making.counts)


def request_for(spec: DistillationSpec, example: Example) -> Request | None:
    prompt, question = example.as_question(Task("rewards", spec.rewards))
    if (asked := prompt.asked) is None:
        return None
    messages = with_system(asked["prompt"], spec.system_prompt) if spec.system_prompt else asked["prompt"]
    schema = spec.json_schema and {"name": "reply", "schema": json.loads(spec.json_schema)}
    body = {
        "model": spec.model,
        "messages": _as_openai_writes(messages),
        "tools": asked.get("tools"),
        "n": spec.samples,
        "temperature": float(spec.samples > 1) if spec.temperature is None else spec.temperature,
        "max_completion_tokens": spec.max_tokens,
        "response_format": schema and {"type": "json_schema", "json_schema": schema},
        # A row's own are for a template, and another server may refuse them.
        "chat_template_kwargs": spec.template_options or (None if spec.url else asked.get("chat_template_kwargs")),
    }
    kept = {"line": example.line, "asked": asked, "row": question.row if spec.rewards else {}}
    return Request(f"line {example.line}", {key: value for key, value in body.items() if value is not None}, kept)


def _as_openai_writes(messages: Messages) -> list[Json]:
    """There every call has an id, which its result names, and its arguments are text."""
    written, unanswered = [], list[str]()
    for place, turn in enumerate(messages):
        message: Json = {"role": turn["role"], "content": turn.get("content") or ""}
        for number, call in enumerate(turn.get("tool_calls") or []):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            unanswered.append(id := call.get("id") or f"c{place:04}{number:04}")
            message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
        if turn["role"] == "tool":
            message["tool_call_id"] = turn.get("tool_call_id") or next(iter(unanswered), None)
            unanswered = [id for id in unanswered if id != message["tool_call_id"]]
        written.append(message)
    return written
