"""What a teacher's dataset will cost, before the teacher is asked."""

import json
from statistics import fmean

from tuneyard.common.errors import FieldError
from tuneyard.data.evaluation.questions import Example
from tuneyard.jobs.datasets import rows
from tuneyard.jobs.distillation.prompts import request_for
from tuneyard.jobs.distillation.submit import Draft, draft
from tuneyard.jobs.models import Generation
from tuneyard.jobs.submit.drafts import why_unusable
from tuneyard.platform.models import Membership
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.distillation import Cost, DistillationSpec
from tuneyard.spec.methods import METHODS

_ROWS_LOOKED_AT = 200
_BYTES_A_TOKEN = 4


def estimate(actor: Membership, spec: DistillationSpec) -> Cost:
    asked = draft(actor, spec)
    replies = asked.prompts * spec.samples
    input_tokens, most_output = round(replies * _prompt_tokens(asked)), replies * spec.max_tokens
    price = spec.price_of(input_tokens, most_output)
    minutes = replies / spec.requests_per_minute if spec.requests_per_minute else None
    hours = _gpu_hours(asked.batch[0], most_output) if asked.batch else None

    said = [
        f"Up to {replies:,} replies to {asked.prompts:,} prompts: about {input_tokens:,} tokens in, "
        f"and at most {most_output:,} out."
    ]
    if asked.batch:
        most = f": at most about {hours:,.2f} hours" if hours is not None else ". No batch has shown its speed yet"
        said.append(f"It takes one {asked.batch[0].gpu_type_id} device, and counts as the team's GPU time{most}.")
    else:
        said.append(f"The prompts are sent to {asked.spec.url}.")
        said.append(
            "Give its prices to see the cost." if price is None else f"At your prices: at most about {price:,.2f}."
        )
        said += [f"At your rate, it takes at least {minutes:,.0f} minutes."] if minutes and minutes >= 2 else []
    return Cost(
        summary=" ".join(said),
        prompts=asked.prompts,
        replies=replies,
        input_tokens=input_tokens,
        most_output_tokens=most_output,
        most_price=price,
        least_minutes=minutes,
        most_gpu_hours=hours,
    )


def _prompt_tokens(asked: Draft) -> float:
    source = asked.source
    start = rows.preview_with(source, ReadOptions.model_validate(asked.options), _ROWS_LOOKED_AT)
    examples = filter(None, (Example.of(0, row, METHODS[start.report.method or "sft"].replies) for row in start.rows))
    bodies = [request.body for example in examples if (request := request_for(asked.spec, example))]
    if not bodies:
        why = "Its rows are plain text." if start.rows else why_unusable(start.report)
        raise FieldError("dataset", f"{source.name} has no prompts for a teacher. {why}")
    texts = (json.dumps([*body["messages"], *body.get("tools", [])], ensure_ascii=False) for body in bodies)
    return fmean(len(text.encode()) for text in texts) / _BYTES_A_TOKEN


def _gpu_hours(work: Generation, tokens: int) -> float | None:
    alike = work.team.generations.filter(model=work.model, gpu_type=work.gpu_type, status=Generation.Status.SUCCEEDED)
    last = alike.filter(findings__output_tokens__gt=0).order_by("created_at").last()
    if last is None or last.ended_at is None or last.started_at is None:
        return None
    return (last.ended_at - last.started_at).total_seconds() / 3600 * tokens / last.outcome.output_tokens
