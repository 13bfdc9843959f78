"""Work that goes on in the background, for as long as the caller has other things to do."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

Task = Callable[[], None]


class Backlog:
    """Tasks that start in order, on all of an executor's slots but one. That one is the caller's.

    With a single slot nothing runs until the caller asks for it.
    """

    def __init__(self, slots: int) -> None:
        self._pool = ThreadPoolExecutor(slots - 1) if slots > 1 else None
        self._waiting: deque[tuple[Task, Future[None]]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, tasks: Iterable[Task]) -> None:
        self._waiting += ((task, self._pool.submit(task) if self._pool else Future()) for task in tasks)

    def finish(self, count: int) -> Iterator[None]:
        """Help with the first `count` tasks, and yield as each is done. It raises what a task raised."""
        running: list[Future[None]] = []
        for _ in range(count):
            task, future = self._waiting.popleft()
            if future.cancel():
                yield task()
            else:
                running.append(future)
            for done in [each for each in running if each.done()]:
                running.remove(done)
                yield done.result()
        yield from (each.result() for each in running)

    def close(self) -> None:
        """Drop the tasks that have not started. Closing the executor ends the others."""
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
