"""Runs one branch of a program beside the other, as far ahead as its waits let it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self


class Producer:
    """Only one of the two runs at a time. The producer's failure is raised in the other."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self._pool, self._is_alone = ThreadPoolExecutor(1), False
        self.is_running = False
        self._work = self._pool.submit(lambda: self._may_run.acquire() and work())
        self._work.add_done_callback(lambda _: self._has_paused.release())

    def resume(self) -> None:
        if not self._work.done():
            self.is_running = True
            self._may_run.release()
            self._has_paused.acquire()
            self.is_running = False
        if self._work.done():
            self._work.result()

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        """Or until nothing else is left to run."""
        while not self._is_alone and not is_ready():
            self._has_paused.release()
            self._may_run.acquire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._is_alone = self.is_running = True
        self._may_run.release()
        self._pool.shutdown()
        if kind is None:
            self._work.result()
