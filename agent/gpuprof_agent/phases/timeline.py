"""The moments at which one sampled step went from phase to phase."""

import itertools
import threading
import time
from typing import Any

import torch

from gpuprof_agent import failure, torch_private
from gpuprof_agent.phases import gc_clock
from gpuprof_protos.vitals import FORWARD, GC, OTHER, PHASES

# A step with more, such as one that holds an evaluation, is not a fair sample.
_MOST_MARKS = 1024


class Timeline:
    def __init__(self, began_at_boundary: int) -> None:
        self.began_at_boundary = began_at_boundary
        self.thread = threading.get_ident()
        self.phase = OTHER
        self.spoiled = False
        self.step = 0
        self._marks: list[tuple[int, int, int]] = []
        self._device = _device_in_use()
        self._events: list[Any] = []
        self._device_seconds: list[float] | None = None
        self.enter(OTHER)

    @torch_private.hidden_from_dynamo
    def enter(self, phase: int) -> int:
        """Returns the phase that it leaves."""
        left, self.phase = self.phase, phase
        if len(self._marks) >= _MOST_MARKS:
            self.spoiled = True
        elif not self.spoiled:
            self._marks.append((phase, time.monotonic_ns(), gc_clock.total_ns[0]))
            if self._device is not None:
                self._record_event()
        return left

    def _record_event(self) -> None:
        """A GPU's host runs ahead and waits in no collective, so only the stream's own clock shows phases."""
        self.spoiled = True
        with failure.ignoring(RuntimeError):  # The job's next CUDA call reports the same error.
            if torch.cuda.current_device() == self._device and not torch.cuda.is_current_stream_capturing():
                event: Any = torch.cuda.Event(enable_timing=True)
                event.record()
                self._events.append(event)
                self.spoiled = False

    def settle(self) -> bool:
        """Whether the GPU has passed every mark. Never waits.

        For the training thread: a query from another thread would break a CUDA graph's capture.
        """
        if self._events:
            try:
                if torch.cuda.is_current_stream_capturing() or not all(each.query() for each in self._events):
                    return False
                pairs = itertools.pairwise(self._events)
                self._device_seconds = [max(0.0, start.elapsed_time(end)) / 1e3 for start, end in pairs]
            except RuntimeError as error:
                if failure.raised_by_signal_handler(error):
                    raise
                self.spoiled = True
            self._events.clear()
        return True

    @property
    def ended_at_ns(self) -> int:
        return self._marks[-1][1]

    def seconds_by_phase(self) -> tuple[float, ...]:
        seconds = [0.0] * len(PHASES)
        # Only DistributedDataParallel says where a forward pass begins.
        other = OTHER if any(phase == FORWARD for phase, _, _ in self._marks) else FORWARD
        for index, ((phase, start, gc_before), (_, end, gc_after)) in enumerate(
            itertools.pairwise(self._marks)
        ):
            length = self._device_seconds[index] if self._device_seconds else (end - start) / 1e9
            collecting = min(length, (gc_after - gc_before) / 1e9)
            seconds[GC] += collecting
            seconds[other if phase == OTHER else phase] += length - collecting
        return tuple(seconds)


def _device_in_use() -> int | None:
    if not torch.cuda.is_initialized():
        return None
    device = torch.cuda.current_device()
    return device if torch_private.has_cuda_context(device) else None
