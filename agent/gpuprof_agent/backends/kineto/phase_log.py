"""Note when the host was in the forward and backward passes of a window that records no operators.

torch has ranges of its own for loading input and for the optimizer.
"""

import itertools
import time
from collections.abc import Iterator, Sequence

from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.phases.timeline import Timeline
from gpuprof_protos.formats.light_notes import Phase
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, OTHER, WAIT


class PhaseLog:
    def __init__(self) -> None:
        self.phases: list[Phase] = []
        self._step: Timeline | None = None

    def begin_step(self) -> None:
        self.end_step()
        if probes.installed:
            probes.abandon()  # The sampler, which runs first, may have chosen the window's first step.
            self._step = Timeline(0, on_host=True)
            probes.begin(self._step)

    def end_step(self) -> None:
        step, self._step = self._step, None
        if step and probes.timeline is step:
            probes.end()
            step.enter(OTHER)
            changes = [(phase, at_ns) for phase, at_ns, _ in step.marks]
            self.phases += passes(changes, time.time_ns() - time.monotonic_ns())


def passes(changes: Sequence[tuple[int, int]], offset_ns: int) -> Iterator[Phase]:
    """The forward and backward passes among a step's changes of phase.

    From (phase, start). Without DDP to mark it, a forward pass is what leads up to a backward one.
    """
    changes = [change for change in changes if change[0] != WAIT]
    changes = [next(run) for _, run in itertools.groupby(changes, lambda change: change[0])]
    marks_forward = any(phase == FORWARD for phase, _ in changes)
    for (phase, start), (following, end) in itertools.pairwise(changes):
        if phase == BACKWARD:
            yield Phase("backward", start + offset_ns, end + offset_ns)
        elif phase == FORWARD or (not marks_forward and (phase, following) == (OTHER, BACKWARD)):
            yield Phase("forward", start + offset_ns, end + offset_ns)
