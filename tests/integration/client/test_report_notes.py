"""A capture carries what its rank's ledger had noted, so `report` names what `diagnose` names."""

import re

import pytest

from gpuprof_client import CaptureOptions
from tests.support import traces
from tests.support.diagnosing import await_finding


def findings_in_a_capture(machine, client):
    trace = client.capture(steps=5).ranks[0].trace
    return machine.ctl("report", "--json", trace).json["findings"]


def test_the_jobs_own_slow_function_is_named_without_recorded_stacks(machine, client):
    machine.train("wastes_time.py", "logs", STEP_SECONDS="0")
    machine.wait_for(lambda: client.diagnose().findings, "a finding")

    (finding,) = findings_in_a_capture(machine, client)

    assert (finding["kind"], finding["location"]["function"]) == ("bottleneck", "write_logs")
    assert finding["seconds_per_step"] == pytest.approx(0.25, rel=0.3)


@pytest.mark.slow
def test_a_call_of_the_collector_is_named_with_its_line_and_only_once(machine, client):
    machine.train("wastes_time.py", "collects")

    def with_lines():
        return [each for each in client.diagnose().findings if each.location]

    (live,) = machine.wait_for(with_lines, "a finding")
    (finding,) = findings_in_a_capture(machine, client)

    assert (live.cause, live.location.function) == ("gc", "tidy_up")
    assert (finding["kind"], finding["location"]["function"]) == ("gc_pauses", "tidy_up")


@pytest.mark.parametrize("light", [False, True])
def test_a_trace_has_the_collections_that_nobody_asked_for_inside_their_steps(machine, client, light):
    machine.train("wastes_time.py", "makes_garbage")

    (result,) = client.capture(steps=3, options=CaptureOptions(light=light)).ranks

    by_step = traces.names_by_step(traces.load(result.trace), "garbage collection")
    assert list(by_step.values()) == [["garbage collection"]] * 3


@pytest.mark.slow
def test_recompilation_is_named_with_its_guard(machine, client):
    machine.train("wastes_time.py", "recompiles", STEP_SECONDS="0")
    machine.wait_for(lambda: client.diagnose().findings, "a finding")

    finding, *_ = findings_in_a_capture(machine, client)

    assert finding["reason"] == "recompilation"
    assert any("size mismatch" in line for line in finding["evidence"])


def test_a_trace_that_does_not_cover_the_time_says_so_instead_of_no_findings(machine, client):
    machine.train("wastes_time.py", "logs", STEP_SECONDS="0", GPUPROF_PHASES="0")
    trace = client.capture(steps=2).ranks[0].trace

    assert re.match(r"Too little was recorded to judge: (9\d|100)%", machine.ctl("report", trace).stdout)
    assert "--stacks" in machine.ctl("report", "--json", trace).json["unseen"]


@pytest.mark.slow
def test_an_expert_that_gets_more_tokens_is_no_slower_machine_live_or_in_a_capture(machine, client):
    machine.train("routed_experts.py", ranks=2)

    live = await_finding(machine, client, "straggler")
    machine.wait_for_ranks(2, step=40)
    found, *_ = machine.ctl("report", "--json", client.capture(steps=6).directory).json["findings"]

    assert (live.ranks, live.reason) == (found["ranks"], found["reason"]) == ([0], "more_work")
    assert "balancing the router" in found["advice"]
