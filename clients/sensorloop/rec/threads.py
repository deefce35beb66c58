"""Threads that work for a writer."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

# A result or an error. SimpleQueue is written in C, and so stays sound when it is interrupted.
Outcome = queue.SimpleQueue[tuple[Any, Exception | None]]


class Worker:
    """Does work in the order given. Unlike an executor it still does while the program exits."""

    def __init__(self, name: str) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )
        threading.Thread(target=self._serve, name=f"sensorloop-{name}", daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._work.put((work, future))
        return future

    def close(self) -> None:
        """The thread ends when it has done what it was given."""
        self._work.put(None)

    def _serve(self) -> None:
        while item := self._work.get():
            work, future = item
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            del item, work, future


class Shield:
    """For work that Ctrl-C must not cut in two.

    Signal handlers raise in the main thread only, so it hands such work to another and waits.
    """

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], Outcome] | None] = (
            queue.SimpleQueue()
        )
        threading.Thread(target=self._serve, name="sensorloop-blocks", daemon=True).start()

    def run(self, work: Callable[[], T]) -> T:
        """However this ends, `work` has by then either finished or not begun."""
        if threading.current_thread() is not threading.main_thread():
            return work()
        result: T
        try:
            result, error = self._submit(work).get()
        except BaseException:
            self._submit(bool).get()
            raise
        if error:
            raise error
        return result

    def close(self) -> None:
        self._work.put(None)

    def _submit(self, work: Callable[[], object]) -> Outcome:
        outcome = Outcome()
        self._work.put((work, outcome))
        return outcome

    def _serve(self) -> None:
        while item := self._work.get():
            work, outcome = item
            try:
                outcome.put((work(), None))
            except Exception as error:
                outcome.put((None, error))
            del item, work, outcome
