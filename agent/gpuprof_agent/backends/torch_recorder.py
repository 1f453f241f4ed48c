"""Record one window with torch's profiler."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from gpuprof_agent import failure
from gpuprof_agent.backends.kineto import (
    child_exit,
    cupti,
    device_tracing,
    fast_ranges,
    heap,
    open_ranges,
    python_tracer,
    scoped_ranges,
    script_profiler,
)
from gpuprof_agent.backends.kineto.budget import Budget
from gpuprof_agent.backends.kineto.gc_log import GcLog
from gpuprof_agent.backends.kineto.light_log import LightLog
from gpuprof_agent.backends.kineto.open_collectives import OpenCollectives
from gpuprof_agent.backends.kineto.other_threads import OtherThreads
from gpuprof_agent.backends.kineto.python_tracer import PythonTracer
from gpuprof_agent.backends.kineto.step_watch import StepWatch
from gpuprof_agent.backends.recorder import CannotRecordError, NotYetError, Recorder
from gpuprof_agent.runtime import gpu, torch_private
from gpuprof_agent.startup.identity import has_process_group
from gpuprof_agent.telemetry import latest_notes
from gpuprof_protos.errors import BusyError, describe
from gpuprof_protos.formats import gc_notes, ledger, light_notes
from gpuprof_protos.formats.agent_messages import WindowRequest
from gpuprof_protos.formats.outcome import BOUNDARY_MARK
from gpuprof_protos.formats.page import Identity
from gpuprof_protos.system.files import remove

_SCRIPT_PROFILER = "the script's own profiler is running"


def check_can_record() -> None:
    if script_profiler.is_active or torch_private.any_profiler_is_recording():
        raise BusyError(_SCRIPT_PROFILER)


class TorchRecorder(Recorder):
    def __init__(self, request: WindowRequest, staging: Path, identity: Identity) -> None:
        super().__init__(request, staging, identity)
        self._cuda = bool(gpu.devices_with_context())
        self._kineto = torch_private.Kineto(
            cuda=self._cuda, shapes=request.shapes, stacks=request.stacks, memory=request.memory
        )
        self._collectives = OpenCollectives()
        self._budget = Budget(request)
        self._collections = GcLog()
        self._watch: StepWatch | None = None
        self._tracer: PythonTracer | None = None
        self._light: LightLog | None = None
        self._other_threads: OtherThreads | None = None
        self._process = os.getpid()
        self._ranges_at_start: scoped_ranges.Ranges = frozenset()
        self._ranges_at_pause: scoped_ranges.Ranges = frozenset()
        self._prepared = self._started = self._paused = self._synchronized = False
        self._gpu_done_at = 0.0

    def prepare(self, ask_for_turn: Callable[[], None]) -> None:
        self._check_this_boundary()
        if script_profiler.is_active or torch_private.any_profiler_is_recording():
            raise CannotRecordError(f"{_SCRIPT_PROFILER}; try again when it has finished")
        if reason := scoped_ranges.why_no_profiler_may_start():
            raise CannotRecordError(reason)
        if self._request.stacks:
            python_tracer.check_can_start()
        if self._cuda:
            if self._identity.profiler == "nsys":
                raise CannotRecordError(
                    "it runs under Nsight Systems, and CUPTI serves one profiler; use --backend cuda"
                )
            cupti.check(teardown=self._request.cupti_teardown)
        child_exit.note_profiler_use()
        self._prepared = True
        self._prepare(self._kineto)
        if self._request.light:
            self._light = LightLog()
        self._watch = StepWatch(self._budget, functools.partial(self._ask_to_pause, ask_for_turn))
        self._watch.start()

    def _prepare(self, session: torch_private.Kineto) -> None:
        policy = cupti.preparing(after_our_window=script_profiler.we_prepared_last())
        script_profiler.note_our_prepare()
        with policy if self._cuda else contextlib.nullcontext():
            session.prepare()

    def start(self, completed_step: int) -> None:
        self._check_this_boundary()
        if self._request.stacks:
            python_tracer.check_can_start()
        distributed_info = json.dumps(self._distributed_info(), default=int)
        self._other_threads = OtherThreads()
        if self._light:
            self._light.collectives.start()
        open_ranges.watch("agent")
        self._collectives.watch()
        self._ranges_at_start = scoped_ranges.around_caller()
        self._started = True
        torch_private.set_profiler_is_recording(True)
        self._kineto.start(user_ranges_only=self._request.light)
        if self._request.stacks:
            self._tracer = PythonTracer()
        self._kineto.add_metadata("distributedInfo", distributed_info)
        # Viewers look for these keys, as torch.profiler writes them.
        request = self._request
        details = {
            "record_shapes": request.shapes,
            "with_stack": request.stacks,
            "profile_memory": request.memory,
        }
        for key in filter(details.get, details):
            self._kineto.add_metadata(key, "1")
        self._budget.start()
        self.mark(completed_step)

    def mark(self, completed_step: int) -> None:
        """Record an empty range at the boundary.

        The finisher turns these marks into ProfilerStep ranges. A range held open from here to the next
        boundary would cross the ranges that are open now. Perfetto drops crossing slices, and CUPTI would
        attribute kernels to the wrong step.
        """
        open_ranges.end("Optimizer.step#")
        self._collections.at_boundary()
        if self._light:
            self._light.phases.end_step()
        with torch.autograd.profiler.record_function(f"{BOUNDARY_MARK}{completed_step}"):
            pass
        if self._light:
            self._light.phases.begin_step()

    def limit_reached(self, *, more_wanted: bool) -> str:
        self._collectives.forget_completed()
        if self._light and more_wanted:
            self._light.collectives.after_step()
        if self._cuda and torch_private.device_tracing_stopped_early():
            return "CUPTI's buffers filled up, so the last step lacks GPU activity; ask for fewer steps"
        if self._tracer and self._tracer.was_replaced():
            return "the script started its own Python profiler, so the last step lacks some Python calls"
        over_budget = self._budget.after_step()
        # The watch has removed the Python tracer, even if this thread had no chance to pause.
        if self._watch and self._watch.reason and (more_wanted or self._tracer):
            return self._watch.reason
        return over_budget if more_wanted else ""

    def pause_if_over_limit(self, *, regardless: bool) -> str:
        if not self._watch or not self._can_act_mid_step():
            return ""
        reason = "it was no longer wanted" if regardless else self._watch.reason
        if reason:
            self._pause()
        return reason

    def must_stop_mid_step(self) -> bool:
        """Whether to stop here. Only --memory needs it, since torch cannot pause recording allocations."""
        if not self._request.memory or not self._can_act_mid_step():
            return False
        return bool(self._limit_passed()) or not self._open_scoped_ranges()

    def _can_act_mid_step(self) -> bool:
        return not self._unsafe_here() and torch_private.thread_is_being_profiled()

    def _ask_to_pause(self, ask_for_turn: Callable[[], None]) -> None:
        self.pause_other_threads()
        ask_for_turn()

    def pause_other_threads(self) -> None:
        """Stop recording Python calls, which goes on in every thread even while ours waits."""
        if tracer := self._tracer:
            tracer.remove()

    def _pause(self) -> None:
        """Record nothing new. It may run between any two bytecodes, so it never waits for the GPU."""
        if self._paused:
            return
        self._ranges_at_pause = scoped_ranges.around_caller()
        self._paused = True
        if self._tracer:
            self._tracer.remove()
        if self._watch and not self._request.memory:
            self._watch.stop()
        torch_private.record_ranges_on_this_thread(False)
        self._collectives.unwatch()
        if self._cuda:
            device_tracing.pause()

    def _open_scoped_ranges(self) -> scoped_ranges.Ranges:
        recorded = scoped_ranges.around_caller() - self._ranges_at_start
        return recorded & self._ranges_at_pause if self._paused else recorded

    def finish(self, destination: Path | None, *, can_wait: bool) -> None:
        if not self._prepared:
            return
        if can_wait and self._unsafe_here():
            raise NotYetError
        began = time.monotonic()
        if not self._started:
            self._ranges_at_start = scoped_ranges.around_caller()
            self._started = True
            # The only way to undo `prepare` is to start and stop.
            self._kineto = torch_private.Kineto(cuda=self._cuda)
            self._kineto.start()
        if torch_private.thread_is_being_profiled():
            self._stop(keep=destination is not None, can_wait=can_wait)
        self._restore()
        if destination and not destination.exists():
            self._kineto.save(os.fspath(destination))
        self._kineto.release()
        heap.return_freed_memory()
        if destination:
            _check_saved(destination)
            with failure.ignoring(OSError):  # The capture was called off meanwhile.
                scoped_ranges.look_for_others(destination)
            if can_wait and not self._paused:
                self._budget.learn(time.monotonic() - max(began, self._gpu_done_at))

    def abandon(self) -> None:
        if torch_private.thread_is_being_profiled():
            fast_ranges.end()
            if self._process == os.getpid() and (ranges := self._open_scoped_ranges()):
                scoped_ranges.strand(ranges, torch_private.hold_profiler_memory())
            self._kineto.detach(then=self._stop_watching())
        self._restore()

    def _stop(self, *, keep: bool, can_wait: bool) -> None:
        open_ranges.end()
        fast_ranges.end()
        if keep and self._other_threads:
            self.warning, self._other_threads = self._other_threads.warning(), None
        self.uses_gpu = any(device.allocated_bytes for device in gpu.memory_by_device())
        if limit := self._limit_passed():
            self._give_up(f"one step recorded too much to stop within {limit}; {self._budget.advice}")
        # Without `can_wait` the job may be exiting, with a collective on the device that never ends.
        if keep and can_wait and not self._synchronized:
            self._synchronized = True
            with failure.ignoring(RuntimeError):  # The job's next CUDA call reports the same error.
                gpu.synchronize()
            self._gpu_done_at = time.monotonic()
        if unfinished := self._unfinished_work():
            if can_wait:
                self._pause()
                raise NotYetError
            self._give_up(f"{unfinished} that began in the window had not ended, so saving was unsafe")
        if keep and self._light:
            self._kineto.add_metadata(light_notes.KEY, self._light.as_json())
        if keep:
            self._kineto.add_metadata(gc_notes.KEY, self._collections.as_json())
            self._kineto.add_metadata(ledger.TRACE_KEY, latest_notes.as_trace_metadata())
        with self._cupti_policy(can_wait=can_wait):
            self._kineto.stop(then=self._stop_watching())

    def _limit_passed(self) -> str:
        return (self._watch.overrun if self._watch else "") or self._budget.limit_passed()

    def _stop_watching(self) -> Iterable[object]:
        """Stop the watch and the Python tracer, and return what puts the job's own profile hooks back."""
        if self._watch:
            self._watch.stop()
        tracer, self._tracer = self._tracer, None
        if tracer is None:
            return ()
        tracer.close()
        return python_tracer.restoring_hooks()

    def _unfinished_work(self) -> str:
        """What still points into the events' memory, which stopping would free."""
        if self._open_scoped_ranges():
            return "an autograd Function, a custom operator or a compiled function"
        return "" if self._collectives.wait_briefly() else "a gloo operation"

    def _give_up(self, reason: str) -> None:
        """Drop the events unread. Unfinished work keeps them alive, and an empty session resets Kineto."""
        self.abandon()
        empty = torch_private.Kineto(cuda=self._cuda)
        self._prepare(empty)
        empty.start()
        with self._cupti_policy(can_wait=False):
            empty.stop()
        raise CannotRecordError(reason)

    def _cupti_policy(self, *, can_wait: bool) -> contextlib.AbstractContextManager[None]:
        """Decide on CUPTI's teardown for this stop.

        A job that is exiting, or starting its own profiler, is no place for a teardown.
        """
        teardown = self._request.cupti_teardown and can_wait
        return cupti.stopping(teardown=teardown) if self._cuda else contextlib.nullcontext()

    def _restore(self) -> None:
        self._stop_watching()
        if self._light:
            self._light.phases.end_step()
        open_ranges.end_and_unwatch("agent")
        self._collectives.unwatch()
        if self._paused:
            torch_private.record_ranges_on_this_thread(True)
        torch_private.set_profiler_is_recording(script_profiler.is_recording)

    def _unsafe_here(self) -> str:
        if torch_private.in_backward_pass():
            return "its steps end inside the backward pass; use --step-on or gpuprof_agent.step()"
        if gpu.is_capturing_graph():
            return "it was capturing a CUDA graph; try again"
        return ""

    def _check_this_boundary(self) -> None:
        if reason := self._unsafe_here():
            raise CannotRecordError(reason)

    def _distributed_info(self) -> dict[str, Any]:
        info: dict[str, Any] = {"rank": self._identity.rank, "world_size": self._identity.world_size}
        if has_process_group():
            info = {
                "backend": torch.distributed.get_backend(),
                **info,
                **torch_private.process_group_details(),
            }
            if info["backend"] == "nccl":
                info["nccl_version"] = ".".join(map(str, torch.cuda.nccl.version()))
        return info


def _check_saved(destination: Path) -> None:
    """Raise if the trace was not written.

    torch's export does not say that it failed, or why. To find out, write where it stopped.
    """
    if destination.exists():
        return
    leftover = destination.with_name(f"{destination.name}.tmp")
    reason = "torch's export failed; the job's log may say why"
    try:
        with leftover.open("ab") as file:
            file.write(bytes(1 << 16))
    except OSError as error:
        reason = describe(error)
    remove(leftover)
    raise CannotRecordError(f"the trace could not be written to {destination.parent}: {reason}")
