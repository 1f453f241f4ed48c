"""Work that only the training thread may do, at those step boundaries at which it is due."""

import threading
from collections.abc import Callable

from gpuprof_agent import failure
from gpuprof_agent.runtime import torch_private
from gpuprof_agent.steps.steps import NEVER, Steps


class Chore:
    def __init__(self, steps: Steps, work: Callable[[], int | None]) -> None:
        self._steps = steps
        self.work = work
        self.due = 0

    def hurry(self) -> None:
        """Have it run at the next boundary. Any thread may ask, and a request that races is lost."""
        self.due = self._steps.due = 0


class Chores:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._chores: list[Chore] = []
        self.thread = threading.main_thread().ident or 0
        """The training thread. Until a step has ended, the main thread stands for it."""
        self.native_thread = 0
        """The kernel's id for it. After a fork, `threading` may still give the parent's."""
        steps.on_due, steps.due = self._run, 0

    def add(self, signal: str, work: Callable[[], int]) -> Chore:
        """Run `work` at the first boundary, and again after as many as it returns, until `signal` fails."""
        self._chores.append(chore := Chore(self._steps, failure.guarded_as_signal(signal, work)))
        return chore

    @torch_private.hidden_from_dynamo
    @failure.guarded
    def _run(self) -> None:
        steps = self._steps
        count, soonest = steps.count, NEVER
        # Until the end, in case one of the job's signal handlers raises in the middle.
        steps.due = count + 1
        if self.thread != threading.get_ident() or not self.native_thread:
            self.thread, self.native_thread = threading.get_ident(), threading.get_native_id()
        for chore in () if failure.off_reason else self._chores:
            if chore.due <= count:
                chore.due = count + (chore.work() or NEVER)
            if chore.due < soonest:
                soonest = chore.due
        steps.due = soonest
