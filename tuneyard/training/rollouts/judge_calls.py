"""Keeps a job within each judge's `max_calls`, across its ranks and its attempts."""

from collections import Counter

from tuneyard.spec.rewards import judges_in
from tuneyard.training.loop.session import Session
from tuneyard.training.rollouts.judges import JUDGE_CALLS


def count_calls(session: Session) -> str | None:
    """All ranks call this after a step's scoring. Says why the job must end, if another step may not fit."""
    grpo, judges, split = session.grpo, session.judges, session.split
    if not (named := judges_in(grpo.rewards)):
        return None
    before = Counter(session.state.method.get(JUDGE_CALLS, {}))
    judges.calls = sum(session.hardware.gather(judges.calls - before), before)
    session.state.method[JUDGE_CALLS] = dict(judges.calls)
    step = session.spec.training.batch_size * grpo.group_size * (1 + grpo.most_redraws)
    # This step and the next may be evaluated, and the verdict has up to three models.
    models = 3 if session.spec.evaluation.baseline_prompt else 2
    needed = step + 2 * len(split.validation) + models * len(split.test)
    for judge in named:
        if (made := judges.calls[judges.name_of(judge)]) + needed > judge.max_calls:
            cause = f"The judge {judge.model} has had {made:,} of its {judge.max_calls:,} calls (max_calls)"
            return f"{cause}, and the rest are too few for another step and the verdict."
    return None
