"""A job behaves the same alone, with an idle agent, and while it is captured.

Each file in scripts/awkward is one case. It takes its steps from `fixed_run`, and prints whatever must not
change. A line `# run: FLAGS` gives it flags of `gpuprof-ctl run`, and `# status: N` says how a program that
dies ends.
"""

import contextlib
import os
import re
import time

import pytest

from gpuprof_client import Client
from gpuprof_daemon.node import py_spy
from gpuprof_protos.errors import GpuprofError
from tests.support import traces
from tests.support.machine import SCRIPTS, Machine, wait_until

PAUSE_AFTER, WINDOW = 6, range(5, 9)
# torch's two lines about the profiler, and what `run` says once the job has ended.
CAPTURE_LINES = re.compile(r"^(USDT:.* profiler_st(art|op)|gpuprof: rank 0: complete, .*)\n", re.MULTILINE)
# The time and pid in torch's log, and faulthandler's list of extension modules, which holds one of grpclib's.
MAY_DIFFER = re.compile(r"\b[VIWE]\d{4} [\d:.]+ +\d+ |(?<=\nExtension modules: ).*")


# Their compiled code depends on what `attach` would have to change.
LEFT_ALONE = {"changes_stance"} | {
    f"compiles_{what}"
    for what in ("autograd", "inherited_step", "nested_breaks", "step_function", "whole_optimizer")
}

# Each case starts three jobs, so `make test` runs only these.
QUICK = {"closes_all_descriptors", "uses_torch_profiler", "waits_for_signals"}


def cases():
    for path in sorted((SCRIPTS / "awkward").glob("*.py")):
        yield pytest.param(path, id=path.stem, marks=[] if path.stem in QUICK else [pytest.mark.slow])


class Run:
    def __init__(self, machine, program, flags=None, *, pauses=False):
        self.machine, self.gate = machine, machine.home / "gate"
        os.mkfifo(self.gate)
        variables = {"PYTHONPATH": str(SCRIPTS), "PYTHONHASHSEED": "0"}
        if flags is None:
            self.job = machine.python(program, **variables, **{"GATE": str(self.gate)} if pauses else {})
        else:
            self.job = machine.launch(program, run=flags, GATE=str(self.gate), **variables)

    def use_agent_in_pause(self, monkeypatch):
        """Has the agent's thread beat and answer a call, so that the job has had the chance to notice it."""
        self.machine.wait_for_ranks(step=PAUSE_AFTER)
        paused_at = time.time()
        (rank,) = self.machine.wait_for(
            lambda: [view for view in self.machine.ranks() if view.heartbeat_at > paused_at], "a heartbeat"
        )
        assert (rank.step, rank.stats.off_reason) == (PAUSE_AFTER, "")
        self.machine.adopt_environment(monkeypatch)

        def stack_in_pause():
            (stack,) = client.stacks()
            return stack.source == "agent" and stack.threads[0].frames[0].startswith("pause (")

        # The step is counted before the program's own work after it, which may outlast a heartbeat.
        with Client() as client:
            self.machine.wait_for(stack_in_pause, "the agent to show the pause")

    def is_paused(self):
        with contextlib.suppress(GpuprofError):
            return any(
                each.startswith("pause (")
                for thread in py_spy.dump(self.job.pid)
                for each in thread["frames"]
            )

    def resume(self):
        def open_gate():
            with contextlib.suppress(OSError):  # The job is not at the gate yet.
                return os.open(self.gate, os.O_WRONLY | os.O_NONBLOCK)

        os.close(wait_until(open_gate, "the job to pause"))

    def behaviour(self):
        code = self.job.code
        return {"code": code, "out": self.job.stdout, "err": MAY_DIFFER.sub("", self.job.stderr)}


@pytest.mark.parametrize("program", list(cases()))
def test_a_job_cannot_tell_that_the_agent_is_there(program, monkeypatch):
    flags = " ".join(re.findall(r"^# run: (.*)", program.read_text(), re.MULTILINE)).split()
    with contextlib.ExitStack() as stack:
        alone, idle, captured = (
            Run(stack.enter_context(contextlib.closing(Machine())), program, each)
            for each in (None, flags, [*flags, f"--capture-steps={WINDOW[0]}:{WINDOW[-1]}"])
        )

        for run in (idle, captured):
            run.use_agent_in_pause(monkeypatch)
            run.resume()

        expected = alone.behaviour()
        assert expected["out"], expected["err"]
        assert expected["code"] == int(
            (re.findall(r"(?:sys\.exit\(|# status: )(-?\d+)", program.read_text()) or [0])[0]
        )
        assert idle.behaviour() == expected
        while_captured = captured.behaviour()
        assert while_captured | {"err": CAPTURE_LINES.sub("", while_captured["err"])} == expected
        with Client() as client:
            (capture,) = client.captures()
            (result,) = client.get(capture.capture_id).ranks
        assert result.state == "complete"
        turns = traces.names_by_step(traces.load(result.trace), "turn ")
        assert turns == {step: [f"turn {step}"] for step in WINDOW}


@pytest.mark.slow
@pytest.mark.parametrize("program", sorted((SCRIPTS / "awkward").glob("*.py")), ids=lambda path: path.stem)
def test_a_job_cannot_tell_that_it_was_attached_to(program, monkeypatch):
    step_on = "".join(re.findall(r"^# run: --step-on (.*)", program.read_text(), re.MULTILINE)) or None
    with contextlib.closing(Machine()) as first, contextlib.closing(Machine()) as second:
        alone, attached = Run(first, program), Run(second, program, pauses=True)
        second.adopt_environment(monkeypatch)
        second.wait_for(attached.is_paused, "the pause")

        with Client() as client:
            result = client.attach([attached.job.pid], step_on=step_on)
        attached.resume()

        assert attached.behaviour() == alone.behaviour()
        reasons = [each.reason for each in result.left_alone]
        if program.stem in LEFT_ALONE:
            assert "would make torch compile" in reasons[0]
        else:
            assert (result.started, reasons) == (1, [])
