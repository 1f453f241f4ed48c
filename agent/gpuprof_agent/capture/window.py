"""The window's state machine: armed, prepared, recording, closing. Only the job's threads drive it."""

import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpuprof_agent import failure
from gpuprof_agent.backends.recorder import CannotRecordError, NotYetError, Recorder
from gpuprof_agent.capture.nccl_timeline import NcclTimeline
from gpuprof_agent.capture.pending_call import PendingCall
from gpuprof_agent.capture.recovery import RecoveryWatch
from gpuprof_agent.capture.slot import PREPARE_AHEAD, Claim, Slot
from gpuprof_agent.steps.steps import Steps
from gpuprof_protos.formats.agent_messages import WindowRequest
from gpuprof_protos.formats.manifest import RECORDING, SAVING
from gpuprof_protos.formats.outcome import RAW_TRACE_NAME, Outcome
from gpuprof_protos.system.files import remove

_LONGEST_WAIT_SECONDS = 5.0
_MOST_BOUNDARIES_TO_CLOSE = 10
_FEWEST_BASELINE_STEPS = 3


@dataclass(frozen=True)
class _Ending:
    error: str = ""
    """Why the window is shorter than was asked, if it is."""
    job_ended: bool = False


_ALL_RECORDED = _Ending()
_CALLED_OFF = _Ending("the capture was called off")
_MANY_THREADS = _Ending("steps end on more than one thread, and the profiler follows only one")
_RENUMBERED = _Ending("the job's step number went backwards")
_INTERRUPTED = _Ending("one of the job's signal handlers raised an exception while a step was ending")


@dataclass
class _Run:
    claim: Claim
    request: WindowRequest
    recorder: Recorder
    thread: int
    """The kernel's id: Python reuses its own as soon as a thread ends."""
    latest_step: int
    mid_step_turn: PendingCall
    prepare_seconds: float = 0.0
    stall_seconds: float = 0.0
    started_at_boundary: int | None = None
    has_started: bool = False
    """The recorder got to the end of `start`, without which its trace is of no use."""
    marked: list[int] = field(default_factory=list)
    """The steps that are sure to have their marks."""
    is_half_done: bool = True
    """The recorder is at work, and stays so if one of the job's signal handlers raises in the middle."""
    step_seconds: float | None = None
    ending: _Ending | None = None
    """Set once no more steps are wanted."""
    attempts_to_close: int = 0
    displaced: bool = False
    """Another profiler has taken over what ours shared with it."""
    nccl: NcclTimeline = field(default_factory=NcclTimeline)
    closed: threading.Event = field(default_factory=threading.Event)

    @property
    def bound_to_other_thread(self) -> bool:
        return self.started_at_boundary is not None and self.thread != threading.get_native_id()


class Window:
    def __init__(
        self, steps: Steps, slot: Slot, make_recorder: Callable[[WindowRequest, Path], Recorder]
    ) -> None:
        self._steps = steps
        self._slot = slot
        self._make_recorder = make_recorder
        self._turn = threading.RLock()
        self._busy = False
        """The job's thread is in our code, which a mid-step turn must not re-enter."""
        self._run: _Run | None = None
        self._recovery: RecoveryWatch | None = None
        self._baseline: list[float] = []
        self._undisturbed_since = 0
        self._thread_state = threading.local()

    @property
    def is_open(self) -> bool:
        return self._run is not None

    @property
    def is_watching(self) -> bool:
        """Whether it is waiting to see the job's pace come back after a window."""
        return self._recovery is not None

    def on_boundary(self) -> None:
        with self._turn:
            self._busy = True
            try:
                self._take_turn()
            finally:
                self._busy = False

    def _take_turn(self) -> None:
        if self._recovery and (verdict := self._recovery.observe()):
            self._slot.report_recovery(verdict)
            self._recovery = None
        if self._run:
            self._advance(self._run)
        if not self._run:
            self._prepare_if_due()
        if not self._run and not self._recovery:
            self._slot.stop_listening_if_free()

    def skip_warm_up(self) -> None:
        """Start recording now, for a schedule whose first step is the very next one."""
        with self._turn:
            if (run := self._run) and run.started_at_boundary is None and run.claim is self._slot.claim:
                self._move_on(run)

    def pause_if_called_off(self) -> None:
        """Pause a cancelled window from any thread, since the next boundary may be an evaluation away."""
        if (run := self._run) and run.started_at_boundary is not None and self._slot.claim is not run.claim:
            run.recorder.pause_other_threads()
            run.mid_step_turn.request()

    def on_turn_mid_step(self) -> None:
        """Pause a window that is over its limits. This interrupts any Python code, so it seldom closes."""
        run = self._run
        if not run or run.started_at_boundary is None or run.bound_to_other_thread or self._busy:
            return
        called_off = self._slot.claim is not run.claim
        if not run.ending and (limit := run.recorder.pause_if_over_limit(regardless=called_off)):
            run.ending = _Ending(limit)
        if run.ending and run.recorder.must_stop_mid_step():
            self.interrupt(run.ending.error)

    def interrupt(self, reason: str, *, job_ended: bool = False) -> None:
        """End an open window now, from any thread, keeping what it has recorded where that is safe."""
        run = self._run
        if run is None:
            return
        run.ending = run.ending or _Ending(reason, job_ended)
        if run.bound_to_other_thread:
            run.closed.wait(min(1 + 3 * self._steps.typical_seconds(), _LONGEST_WAIT_SECONDS))
        if not self._turn.acquire(timeout=run.request.max_stall_seconds):
            return
        was_busy, self._busy = self._busy, True
        try:
            if self._run is not run:
                return
            if run.bound_to_other_thread:
                run.displaced = True
                run.nccl.stop(wait=False)
                self._slot.fail(run.claim, f"{reason}, on another thread, and the trace could not be saved")
            else:
                self._close(run, can_wait=False)
        except Exception:
            # There may be no other chance, and a profiler left on this thread would crash the exit.
            self._run = None
            run.nccl.stop(wait=False)
            run.recorder.abandon()
            raise
        finally:
            self._busy = was_busy
            self._turn.release()

    def abandon_in_child(self) -> None:
        """Forget the window after a fork. It takes no lock, whose holder may not have been copied."""
        run, self._run = self._run, None
        if run and run.started_at_boundary is not None:
            run.recorder.abandon()

    def _prepare_if_due(self) -> None:
        claim = self._slot.claim
        request = claim.request if claim else None
        if not claim or not request or self._steps.number < request.first_step - PREPARE_AHEAD:
            return
        began = self._steps.now()
        undisturbed = self._steps.recent_durations(self._undisturbed_since)
        if len(undisturbed) >= min(_FEWEST_BASELINE_STEPS, len(self._baseline)):
            self._baseline = undisturbed
        self._recovery = None
        remove(claim.staging / RAW_TRACE_NAME)
        run = _Run(
            claim,
            request,
            self._make_recorder(request, claim.staging),
            threading.get_native_id(),
            self._steps.number,
            PendingCall(failure.guarded(self.on_turn_mid_step)),
        )
        self._run = run
        run.recorder.end_window = self.interrupt
        try:
            run.recorder.prepare(run.mid_step_turn.request)
        except CannotRecordError as error:
            self._run = None
            self._slot.fail(claim, str(error))
        run.is_half_done = False
        run.prepare_seconds = self._steps.now() - began

    def _advance(self, run: _Run) -> None:
        run.ending = run.ending or self._ending_before_step(run)
        if not run.ending:
            run.latest_step = self._steps.number
            self._move_on(run)
        if run.ending and not run.bound_to_other_thread:
            run.attempts_to_close += 1
            self._close(run, can_wait=run.attempts_to_close < _MOST_BOUNDARIES_TO_CLOSE)

    def _ending_before_step(self, run: _Run) -> _Ending | None:
        if self._slot.claim is not run.claim:
            return _CALLED_OFF
        if run.thread != threading.get_native_id():
            return _MANY_THREADS
        if run.is_half_done:
            return _INTERRUPTED
        return _RENUMBERED if self._steps.number <= run.latest_step else None

    def _move_on(self, run: _Run) -> None:
        run.is_half_done = True
        ending = self._start(run) if run.started_at_boundary is None else self._record(run)
        run.ending = ending or run.ending
        run.is_half_done = False

    def _start(self, run: _Run) -> _Ending | None:
        self._slot.report_phase(run.claim, RECORDING, self._steps.count)
        if threading.current_thread() is not threading.main_thread():
            self._thread_state.closer = getattr(self._thread_state, "closer", None) or _CloseAtThreadExit(
                self
            )
        run.started_at_boundary = self._steps.count
        began = self._steps.now()
        try:
            run.nccl.start(run.claim.staging)
            run.recorder.start(self._steps.number)
            run.has_started = True
            run.prepare_seconds += self._steps.now() - began
        except CannotRecordError as error:
            run.started_at_boundary = None
            return _Ending(str(error))
        return None

    def _record(self, run: _Run) -> _Ending | None:
        run.recorder.mark(self._steps.number)
        run.marked.append(self._steps.number)
        more_wanted = len(run.marked) < run.request.steps
        if limit := run.recorder.limit_reached(more_wanted=more_wanted):
            return _Ending(limit)
        return None if more_wanted else _ALL_RECORDED

    def _close(self, run: _Run, *, can_wait: bool) -> None:
        began = self._steps.now()
        trace = run.claim.staging / RAW_TRACE_NAME
        started_at = run.started_at_boundary
        keep = run.has_started and self._slot.claim is run.claim
        ending = run.ending or _ALL_RECORDED
        self._slot.report_phase(run.claim, SAVING, started_at or 0)
        try:
            if run.displaced:
                run.recorder.abandon()
            else:
                run.recorder.finish(trace if keep else None, can_wait=can_wait)
        except NotYetError:
            run.stall_seconds += self._steps.now() - began
            self._slot.report_phase(run.claim, RECORDING, started_at or 0)
            return
        except CannotRecordError as lost:
            keep, ending = False, _Ending(str(lost))
        # Only now: the recorder has waited for the GPU, and NCCL reports some operations only as they run.
        run.nccl.stop(wait=keep)
        stall_seconds = self._steps.now() - began
        run.stall_seconds += stall_seconds
        if started_at is not None:
            self._steps.catch_up()
            during = self._steps.durations(started_at, started_at + len(run.marked))
            run.step_seconds = statistics.median(during) if during else None
        self._undisturbed_since = self._steps.count + 1
        if keep:
            # A GPU was still working for an unknown part of the stall.
            idle_seconds = 0.0 if run.recorder.uses_gpu else stall_seconds
            self._recovery = RecoveryWatch(run.claim.capture_id, self._baseline, self._steps, idle_seconds)
        self._slot.conclude(run.claim, self._outcome(run, ending, has_trace=keep))
        self._run = None
        run.closed.set()

    def _outcome(self, run: _Run, ending: _Ending, *, has_trace: bool) -> Outcome:
        marked = run.marked if has_trace else []
        return Outcome(
            run.claim.capture_id,
            run.request.sequence,
            ending.error,
            job_ended=ending.job_ended,
            has_trace=has_trace,
            steps_recorded=len(marked),
            first_step=marked[0] if marked else None,
            last_step=marked[-1] if marked else None,
            uses_gpu=run.recorder.uses_gpu,
            warning=run.recorder.warning,
            prepare_seconds=run.prepare_seconds,
            stall_seconds=run.stall_seconds,
            step_seconds_before=statistics.median(self._baseline) if self._baseline else None,
            step_seconds_during=run.step_seconds,
        )

    def close_if_on_this_thread(self, reason: str) -> None:
        if self._run and self._run.thread == threading.get_native_id():
            self.interrupt(reason)


class _CloseAtThreadExit:
    """Closes the window when its thread ends. A thread clears its local storage, and so this, last."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._owner = threading.get_native_id()

    def __del__(self) -> None:
        # A fork clears the other threads' storage too, in the child.
        if self._owner == threading.get_native_id():
            self._window.close_if_on_this_thread("the training thread ended")
