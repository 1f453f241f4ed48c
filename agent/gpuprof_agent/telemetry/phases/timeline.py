"""The moments at which one sampled step went from phase to phase."""

import enum
import itertools
import time
from threading import get_ident
from time import monotonic_ns

import torch

from gpuprof_agent import failure
from gpuprof_agent.runtime import gpu, gpu_events, torch_private
from gpuprof_agent.runtime.gc_clock import total_ns as collected_ns
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, GC, INPUT, OPTIMIZER, OTHER, PHASES, WAIT

# A step with more, such as one that holds a long evaluation, has only its wall time measured.
_MOST_MARKS = 4096


class Waits(enum.IntEnum):
    """The ways in which a step was seen to communicate. They go in sets, since a Flag's `|` is slow."""

    PLAIN = enum.auto()
    SHARDED = enum.auto()
    FUNCTIONAL = enum.auto()
    ON_SIDE_STREAM = enum.auto()


class Timeline:
    """The marks of one sampled step.

    A GPU's host runs ahead and waits in no collective, so there the marks are events on its stream.
    """

    def __init__(self, began_at_boundary: int, *, on_host: bool = False) -> None:
        self.began_at_boundary = began_at_boundary
        self.thread = get_ident()
        self.phase = OTHER
        self.spoiled = False
        self.step = 0
        self.waits: set[Waits] = set()
        self.batches = self.passes = self.optimizers_open = 0
        self.loaded = self.model_inputs = self.routed = 0
        """The elements in the loader's batches, in DDP's inputs, and in what all-to-alls brought."""
        self.has_exchanged = self.receives_after_backward = False
        self.upstream: int | None = None
        self.ended_at = 0.0
        """When it was seen to have ended, on the monotonic clock."""
        self.marks = [(OTHER, monotonic_ns(), collected_ns[0])]
        """Each phase that the host entered, when, and the total time of garbage collection by then."""
        self.stream = None
        self._events: list[gpu_events.Event] = []
        self._lengths: list[float] = []
        """Those between its events, once they are settled."""
        self._ran_dry: list[bool] = []
        if gpu.training_device is not None and not on_host:
            self.stream = torch.cuda.current_stream(gpu.training_device)
            self._record_event()

    @torch_private.hidden_from_dynamo
    def enter(self, phase: int) -> int:
        """Go into a phase, and return the one that it leaves."""
        left, self.phase = self.phase, phase
        if len(self.marks) >= _MOST_MARKS:
            self.spoiled = True
        elif not self.spoiled:
            self.marks.append((phase, monotonic_ns(), collected_ns[0]))
            if self.stream is not None:
                self._record_event()
        return left

    @torch_private.hidden_from_dynamo
    def note_closure(self) -> None:
        """Take the optimizer's time since the last backward pass for a forward pass, run by its closure."""
        for index in reversed(range(len(self.marks))):
            phase, at_ns, collected = self.marks[index]
            if phase == BACKWARD:
                break
            if phase == OPTIMIZER:
                self.marks[index] = OTHER, at_ns, collected

    @torch_private.hidden_from_dynamo
    def follows_current_stream(self) -> bool:
        return self.stream is None or self.stream == torch.cuda.current_stream(self.stream.device_index)

    def _record_event(self) -> None:
        self.spoiled = True
        try:
            if not gpu.is_capturing_graph():
                self._ran_dry.append(bool(self.stream and self.stream.query()))
                self._events.append(gpu_events.record(self.stream))
                self.spoiled = False
        except RuntimeError as error:  # The job's next CUDA call reports the same error.
            if failure.raised_by_signal_handler(error):
                raise

    def settle(self) -> bool:
        """Measure its phases, if the GPU has passed every mark. It never waits, and says whether it did."""
        if self.stream is not None:
            try:
                if gpu.is_capturing_graph() or not self._events[-1].query():
                    return False
                self._lengths = list(
                    itertools.starmap(gpu_events.seconds_between, itertools.pairwise(self._events))
                )
            except RuntimeError as error:
                if failure.raised_by_signal_handler(error):
                    raise
                self.spoiled = True
            self.release()
        self.ended_at = time.monotonic()
        return True

    def release(self) -> None:
        if self._events:
            gpu_events.give_back(self.stream, self._events)
            self._events = []

    def host_paced_seconds(self) -> float:
        """The length of the phases of its own work at whose end the GPU had nothing left to run."""
        phases = zip(self.marks, self._lengths, self._ran_dry[1:], strict=False)
        return sum([length for mark, length, ran_dry in phases if ran_dry and mark[0] not in (INPUT, WAIT)])

    def seconds_by_phase(self, typical_seconds: float) -> tuple[float, ...]:
        seconds, marks = [0.0] * len(PHASES), self.marks
        lengths = self._lengths or [(end[1] - start[1]) / 1e9 for start, end in itertools.pairwise(marks)]
        marks_forward = False
        for (phase, _, _), length in zip(marks, lengths, strict=False):
            seconds[phase] += length
            marks_forward |= phase == FORWARD
        if marks[0][2] != marks[-1][2]:
            # A GPU goes on with queued work during a collection, so that costs only what the step ran over.
            overrun = sum(lengths) - (0.0 if self.stream is None else typical_seconds)
            for (phase, _, before), (_, _, after), length in zip(marks, marks[1:], lengths, strict=False):
                collecting = max(0.0, min(length, (after - before) / 1e9, overrun - seconds[GC]))
                seconds[GC] += collecting
                seconds[phase] -= collecting
        if not marks_forward:  # Only DistributedDataParallel says where a forward pass begins.
            seconds[FORWARD], seconds[OTHER] = seconds[OTHER], 0.0
        return tuple(seconds)
