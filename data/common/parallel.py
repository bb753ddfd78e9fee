"""Prefetching on a thread pool, and progress bars."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tqdm import tqdm

_THREAD_COUNT = min(os.process_cpu_count() or 1, 8)


def map_with_prefetch[T, U](function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Applies `function` on a thread pool, with a bounded number of pending results.

    Unlike `Executor.map`, it finishes the pending calls after an error, because they may be writes.
    """
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * _THREAD_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def track_progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """Shows a progress bar, in units of images, if standard error is a terminal."""
    return tqdm(items, label, total, leave=False, unit="image", disable=None)
