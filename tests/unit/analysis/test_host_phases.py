"""What a trace's host was doing where ranges overlap, and what `report` concludes from that."""

import pytest

from gpuprof_analysis.diagnosis.report import build_report
from gpuprof_analysis.readers import any_format
from gpuprof_client.report.brief import headline
from tests.support.simulated_job import LOADER, complete, write_trace

BACKWARD = "autograd::engine::evaluate_function: MmBackward0"


def named(name, start, end, **more):
    return complete("user_annotation", name, start, end - start, **more)


def operator(name, start, end):
    return complete("cpu_op", name, start, end - start)


@pytest.fixture
def figures(tmp_path):
    def of_one_step(*events):
        trace = write_trace(tmp_path / "trace.json", [named("ProfilerStep#1", 0, 1000), *events])
        return any_format.summarize(trace).figures

    return of_one_step


def test_the_model_that_an_optimizers_closure_runs_is_not_the_optimizer(figures):
    passes = operator("aten::mm", 0, 300), operator(BACKWARD, 300, 950)

    phases = figures(named("Optimizer.step#SGD.step", 0, 1000), *passes).phases_us

    assert phases == {"operators": 300, "backward": 650, "optimizer": 50}


def test_an_optimizer_that_runs_inside_the_backward_pass_keeps_its_time(figures):
    phases = figures(operator(BACKWARD, 0, 1000), named("Optimizer.step#SGD.step", 600, 900)).phases_us

    assert phases == {"backward": 700, "optimizer": 300}


def test_a_send_is_not_waited_for_while_the_loop_goes_on(figures):
    phases = figures(named("gloo:send", 0, 1000), operator("aten::mm", 700, 800)).phases_us

    assert phases == {"untraced": 700, "operators": 100, "communication": 200}


def test_a_wait_for_gloos_own_thread_counts_although_that_thread_ends_its_range_late(figures):
    phases = figures(named("gloo:all_reduce", 0, 900, tid=101), operator("aten::add", 800, 890)).phases_us

    assert phases["communication"] == 810


def test_an_autograd_function_that_waits_for_its_collective_is_not_computing(figures):
    call = operator("_AllToAll", 0, 1000), operator("c10d::alltoall_base_", 100, 150)

    found = figures(*call, named("gloo:all_to_all", 150, 900, tid=101))

    assert found.phases_us["communication"] == found.steps[0].breakdown.exposed_comm_us == 750


def report_on(tmp_path, *parts):
    """Each part is the name of a range or an operator, and its milliseconds in each step."""
    events, now = [], 0
    for step, lengths in enumerate(zip(*(each for _, each in parts), strict=True)):
        events.append(named(f"ProfilerStep#{step}", now, now + 1000 * sum(lengths)))
        for (name, _), length in zip(parts, lengths, strict=True):
            make = operator if name == "aten::mm" else named
            events += [make(name, now, now + 1000 * length)] * bool(length)
            now += 1000 * length
    return build_report([any_format.summarize(write_trace(tmp_path / "trace.json", events))])


def test_input_that_takes_a_ninth_of_a_step_is_not_put_down_to_the_scheduler(tmp_path):
    (finding,) = report_on(tmp_path, (LOADER, [25] * 10), ("aten::mm", [200] * 10)).findings

    assert (finding.kind, finding.seconds_per_step) == ("input_bound", pytest.approx(0.025))


def test_long_collections_count_although_the_steps_beside_them_were_slow_too(tmp_path):
    collections = [250 * (step % 14 == 7) for step in range(42)]
    model = [280 if 7 < step % 14 < 13 else 200 for step in range(42)]

    (finding,) = report_on(tmp_path, ("garbage collection", collections), ("aten::mm", model)).findings

    assert (finding.kind, finding.cause) == ("slow_step", "gc")
    assert finding.seconds_per_step == pytest.approx(0.25 / 14, rel=0.05)
    assert "gc.freeze()" in finding.advice


def test_a_large_loss_that_a_few_steps_cannot_confirm_is_not_called_no_findings(tmp_path):
    report = report_on(tmp_path, (LOADER, [0, 150, 0, 0, 150]), ("aten::mm", [200] * 5))

    assert report.findings == []
    assert report.unseen.startswith("it takes more steps to be sure that getting input takes")
    assert headline(report).startswith("A step takes 200 ms, or 275 ms on average.")
