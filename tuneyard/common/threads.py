from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(call: Callable[[Item], Result], items: Iterable[Item], width: int) -> Iterator[Result]:
    """The results in order. After an error, or once the caller stops asking, nothing more is begun."""
    if width == 1:
        yield from map(call, items)
        return
    pool = ThreadPoolExecutor(width)
    try:
        yield from pool.map(call, items)
    finally:
        pool.shutdown(cancel_futures=True)
