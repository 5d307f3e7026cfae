"""Run tasks on an executor so that a worker's death costs no other task."""

import contextlib
import os
import queue
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor, as_completed
from typing import Any, Protocol, TypeVar

import loky

Task = TypeVar("Task")
Result = TypeVar("Result")


class Pool(Protocol):
    """What is needed of an executor."""

    def submit(self, function: Callable[[Task], Result], task: Task, /) -> Future[Result]: ...


class LocalPool:
    """Worker processes that live and die apart: in an ordinary pool, one death fails every task."""

    def __init__(self, workers: int) -> None:
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, loky.cpu_count() // workers)))
        self._environment = {"OMP_NUM_THREADS": threads}
        self._threads, self._closed = ThreadPoolExecutor(workers), False
        self._idle: queue.SimpleQueue[loky.ProcessPoolExecutor | None] = (
            queue.SimpleQueue()
        )  # None for one that has yet to start
        self._started: list[loky.ProcessPoolExecutor] = []
        for _ in range(workers):
            self._idle.put(None)

    def submit(self, function: Callable[[Task], Result], task: Task, /) -> Future[Result]:
        return self._threads.submit(self._call, function, task)

    def _call(self, function: Callable[[Task], Result], task: Task) -> Result:
        worker = self._idle.get()
        try:
            if worker is None:
                worker = loky.ProcessPoolExecutor(1, env=self._environment)
                self._started.append(worker)
            if self._closed:
                raise BrokenExecutor("the run was stopped")
            return worker.submit(function, task).result()
        except BrokenExecutor:
            worker = None
            raise ChildProcessError("its worker process was killed, perhaps for lack of memory") from None
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._started:
            worker.shutdown(kill_workers=True)
        self._threads.shutdown()


def run_all(
    function: Callable[[Task], Result], tasks: Sequence[Task], executor: Any, workers: int | None
) -> Generator[tuple[int, Result | Exception], None, None]:
    """Each task's index with its result or its exception, as they finish.

    A task that is lost is tried once more, alone. If the executor itself breaks, local processes take over.
    """
    size = min(workers or loky.cpu_count(), len(tasks))
    if executor is None and (workers == 1 or not tasks):
        yield from enumerate(map(function, tasks))
        return
    with contextlib.ExitStack() as stack:

        def local() -> LocalPool:
            pool = LocalPool(size)
            stack.callback(pool.close)
            return pool

        def attempt(pool: Pool, indices: Sequence[int]) -> Iterator[tuple[int, Result | Exception]]:
            futures = {_submit(pool, function, tasks[i]): i for i in indices}
            stack.callback(lambda: [future.cancel() for future in futures])
            for future in as_completed(futures):
                yield futures[future], _outcome(future)

        if hasattr(executor, "get_executor"):  # a Dask client
            executor = executor.get_executor(pure=False)
        pool, lost = executor or local(), {}
        for index, outcome in attempt(pool, range(len(tasks))):
            if isinstance(outcome, BaseException):
                lost[index] = outcome
            else:
                yield index, outcome
        if any(isinstance(error, BrokenExecutor) for error in lost.values()):
            yield from attempt(local(), sorted(lost))
        else:
            for index in sorted(lost):
                yield from attempt(pool, [index])


def _submit(pool: Pool, function: Callable[[Task], Result], task: Task) -> Future[Result]:
    try:
        future = pool.submit(function, task)
    except BrokenExecutor as error:
        future = Future()
        future.set_exception(error)
    return future


def _outcome(future: Future[Result]) -> Result | Exception:
    try:
        return future.result()
    except Exception as error:
        return error
