"""Each step's rows, read from the token files while the step before it runs."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch.utils.data import DataLoader

from tuneyard.data.tokens import TokenRow
from tuneyard.training.loop.session import Session
from tuneyard.training.vision.inputs import vision_of


def batches(session: Session, first_step: int) -> DataLoader[Any]:
    """The whole job as one of the Trainer's epochs. Every rank gets the whole batch, and picks its own share."""
    last_step = session.plan.total_steps
    reader = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
    ahead: dict[int, Future[list[TokenRow]]] = {}

    def read(step: int) -> list[TokenRow]:
        rows = [session.split.train[index] for index in session.plan.rows(step)]
        if tower := vision_of(session.model).tower:
            tower.prepare(id for row in rows for id in row.images)
        return rows

    def take(step: Any) -> dict[str, Any]:
        asked_at = time.perf_counter()
        rows = (ahead.pop(step, None) or reader.submit(read, step)).result()
        waited = time.perf_counter() - asked_at
        if step < last_step:
            ahead[step + 1] = reader.submit(read, step + 1)
        return {"step": step, "rows": rows, "waited": waited}

    steps: Any = range(first_step, last_step + 1)
    return DataLoader(steps, batch_size=None, collate_fn=take)
