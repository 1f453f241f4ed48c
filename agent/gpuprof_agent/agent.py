"""One rank's agent: its parts, wired together."""

import contextlib
import importlib
import os
import time
from pathlib import Path

from gpuprof_agent import failure
from gpuprof_agent.backends.kineto import script_profiler
from gpuprof_agent.backends.recorder import Recorder
from gpuprof_agent.backends.torch_recorder import check_can_record
from gpuprof_agent.black_box.black_box import BlackBox
from gpuprof_agent.capture.scheduler import Scheduler
from gpuprof_agent.capture.slot import Slot
from gpuprof_agent.capture.window import Window
from gpuprof_agent.rpc.server import AgentServer
from gpuprof_agent.rpc.service import AgentService
from gpuprof_agent.runtime import running_job
from gpuprof_agent.startup import identity
from gpuprof_agent.steps.chores import Chores
from gpuprof_agent.steps.steps import NEVER, Steps
from gpuprof_agent.telemetry import stacks
from gpuprof_agent.telemetry.page_writer import PageWriter
from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.publisher import Publisher
from gpuprof_protos.errors import GpuprofError, describe
from gpuprof_protos.formats import page_files
from gpuprof_protos.formats.agent_messages import WindowRequest
from gpuprof_protos.formats.backends import BACKENDS
from gpuprof_protos.formats.numbering import FROM_ATTACH
from gpuprof_protos.formats.outcome import JOB_ENDED
from gpuprof_protos.formats.page import WindowStatus
from gpuprof_protos.formats.schedule import Schedule
from gpuprof_protos.system import places

# `attach` waits for the first milestones, which only a heartbeat publishes.
_QUICK_BEATS_AFTER_ATTACH = 12
_RECORDERS: dict[str, type[Recorder]] = {
    name: getattr(
        importlib.import_module(f"gpuprof_agent.backends.{name}_recorder"), f"{name.title()}Recorder"
    )
    for name in BACKENDS
}


class Agent:
    def __init__(self, job_name: str, *, attached: bool = False) -> None:
        token = self._token = os.urandom(places.TOKEN_LENGTH // 2).hex()
        self._runtime_dir = places.runtime_dirs()[0]
        self._started_at = time.time()
        self._page = PageWriter(self._runtime_dir, token)
        self.steps = Steps(self._page.counters)
        self._chores = Chores(self.steps)
        if attached:
            self.steps.numbering, self._chores.thread = FROM_ATTACH, running_job.likely_training_thread()
        self._publisher = Publisher(self.steps, self._chores, self._page, token)
        self._black_box = BlackBox(self.steps, self._page, token)
        self.slot = Slot(self.steps, places.data_dir(), token, self._publish_window)
        self._window = Window(self.steps, self.slot, self._make_recorder)
        self._scheduler: Scheduler | None = None
        socket_path = places.agent_socket(self._runtime_dir, token)
        self._server = AgentServer(
            AgentService(self), socket_path, self.heartbeat, self._publisher, self._put_back_files
        )
        self._server.pulse.quick_beats = _QUICK_BEATS_AFTER_ATTACH * attached
        self.identify(job_name)

    def start(self) -> None:
        places.check_runtime_dir(self._runtime_dir, create=True)
        page_files.sweep(self._runtime_dir)
        try:
            self._create_socket_and_page()
        except OSError as error:
            raise GpuprofError(f"cannot write to {self._runtime_dir}: {describe(error)}") from error
        script_profiler.before_start = self._yield_to_script
        self._black_box.start()
        self._server.start()

    def identify(self, job_name: str) -> None:
        self._identity = identity.discover(job_name, self._started_at)
        self._page.write_identity(self._identity)
        probes.in_group = self._identity.has_process_group

    def follow(self, schedule: Schedule) -> None:
        if self._scheduler is None:
            self._scheduler = Scheduler(schedule, self.steps, self.slot, self._runtime_dir, self._token)
            self.steps.listener = self.slot.idle_listener = self.on_boundary

    @failure.guarded
    def on_boundary(self) -> None:
        if failure.off_reason:
            self._window.close_if_on_this_thread("the agent is off")
            if not self._window.is_open:
                self.steps.listener = None
            return
        first_step = self._scheduler and self._scheduler.arm_if_due(self._identity, self.on_boundary)
        self._window.on_boundary()
        if self.slot.claim or self._window.is_watching:
            self.steps.time_next_step()
        if first_step == self.steps.number + 1:
            self._window.skip_warm_up()

    def check_can_record(self) -> None:
        if not self._window.is_open:
            check_can_record()

    def stacks_as_json(self) -> str:
        return stacks.all_threads_as_json(self._chores.thread)

    def publish(self) -> None:
        """Bring the page's file up to date."""
        try:
            self._page.copy_to_file()
        except OSError:
            self._server.hurry_upkeep()

    def turn_off(self) -> None:
        """Stop serving, and fail any capture. The page stays, to tell users why."""
        self._server.stop()
        self._publisher.publish_off()
        self._black_box.beat(self._publisher.latest)
        if claim := self.slot.claim:
            self.slot.fail(claim, f"its agent is off: {failure.off_reason}")
        with contextlib.suppress(OSError):
            self._page.copy_to_file()
        self._window.close_if_on_this_thread("the agent is off")

    def close(self) -> None:
        """Save any open window and shut down. A process that exits with the profiler running would crash."""
        try:
            self._window.interrupt(JOB_ENDED, job_ended=True)
            if self._scheduler:
                self._scheduler.report_if_unreached(self._identity)
        finally:
            if claim := self.slot.claim:
                self.slot.fail(
                    claim, f"the job ended after step {self.steps.number}, before the window opened"
                )
            self._server.stop()
            self._black_box.close(self._publisher.latest)
            self._publisher.publish_end()
            with contextlib.suppress(OSError):
                self._page.copy_to_file()
            self._page.close_file()
            with contextlib.suppress(OSError):
                page_files.sweep(self._runtime_dir)

    def abandon_in_child(self) -> None:
        self.steps.listener, self.steps.due = None, NEVER
        probes.abandon()
        self._black_box.abandon_in_child()
        self._server.abandon_in_child()
        self._page.close_file()
        self._window.abandon_in_child()

    def _make_recorder(self, request: WindowRequest, staging: Path) -> Recorder:
        return _RECORDERS[request.backend](request, staging, self._identity)

    def _publish_window(self, status: WindowStatus) -> None:
        self._publisher.note_window(status)
        self._page.write_window(status)

    def _put_back_files(self) -> None:
        if not (self._page.has_file() and self._server.is_reachable()):
            with contextlib.suppress(OSError, GpuprofError):  # The next upkeep tries again.
                places.check_runtime_dir(self._runtime_dir, create=True)
                self._create_socket_and_page()

    def _create_socket_and_page(self) -> None:
        if not self._server.is_reachable():
            self._server.listen()
        self._page.create_file()

    def heartbeat(self) -> None:
        if failure.off_reason:
            return
        self.slot.expire()
        self._window.pause_if_called_off()
        self._publisher.beat()
        self.publish()
        self._black_box.beat(self._publisher.latest)

    @failure.guarded
    def _yield_to_script(self) -> None:
        self._window.interrupt("the script started its own profiler")
