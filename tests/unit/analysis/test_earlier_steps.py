"""A capture's findings beside the steps that its ranks measured before it."""

import base64
import json
import random
from types import SimpleNamespace

import pytest

from gpuprof_analysis.diagnosis.report import build_report
from gpuprof_client.report.folding import fold
from gpuprof_protos.formats.ledger import TRACE_KEY
from tests.support.simulated import diagnose, simulate
from tests.support.simulated_job import Job


def earlier(work, slowness=(1, 1)):
    """Each of two ranks' entries, where time follows `work(rank, step)`."""
    entries = [[], []]
    for step in range(11, 59):
        seconds = [work(rank, step) * slowness[rank] / 2000 for rank in range(2)]
        for rank, own in enumerate(seconds):
            entries[rank].append([step, work(rank, step), 1, 0, 0, [0, own, 0, max(seconds) - own, 0, 0, 0]])
    return entries


def report_on(tmp_path, entries, slowdown, models=("1/2", "1/2"), **more):
    job = Job(ranks=2, slowdown=slowdown, **more)
    traces = job.traces()
    for trace, own, model in zip(traces, entries, models, strict=True):
        notes = {"earlier": own, "model": model, "version": 1}
        trace[TRACE_KEY] = base64.b64encode(json.dumps(notes).encode()).decode()
    return build_report(job.summaries(tmp_path, traces))


def findings(*arguments, **more):
    return [(each.kind, each.ranks, each.reason) for each in report_on(*arguments, **more).findings]


def any_length(rank, step):
    return random.Random(f"{rank} {step}").choice([50, 100, 200])


def test_larger_batches_are_told_from_a_slower_machine(tmp_path):
    larger, slower = earlier(lambda rank, _: 100 + 50 * rank), earlier(lambda *_: 100, (1, 1.5))

    assert findings(tmp_path, larger, {1: 1.5}) == [("straggler", [1], "more_work")]
    assert findings(tmp_path, slower, {1: 1.5}) == [("straggler", [1], "slower_machine")]


def test_a_rank_with_another_model_is_not_called_a_slower_machine(tmp_path):
    slower = earlier(lambda *_: 100, (1, 1.5))

    assert findings(tmp_path, slower, {1: 1.5}, ("1/", "2/")) == [("straggler", [1], None)]


@pytest.mark.parametrize(("before", "found"), [(0.02, [("input_bound", [0, 1], None)]), (0, [])])
def test_they_confirm_slow_input_that_comes_in_too_few_of_a_traces_steps(tmp_path, before, found):
    entries = [[step, 0, 1, 0, 0, [before, 0.05, 0, 0, 0, 0, 0]] for step in range(11, 59)]
    delays = {(rank, step): 40_000 for rank in range(2) for step in (2, 5)}

    assert findings(tmp_path, [entries] * 2, {}, input_us=delays) == found


@pytest.mark.parametrize(
    ("shares", "is_said"), [([0.6], True), ([0.95], False), ([1.5], False), ([0.5, 0.5, 1], False)]
)
def test_a_report_says_when_the_recorded_steps_were_slower_than_those_before(tmp_path, shares, is_said):
    delays = dict.fromkeys(range(2), 40_000)
    step = report_on(tmp_path, [[], []], {}, input_us=delays).summaries[0].step_us / 1e6
    entries = [[n, 0, 1, 0, 0, [0, step * shares[n % len(shares)], 0, 0, 0, 0, 0]] for n in range(11, 59)]

    report = report_on(tmp_path, [entries] * 2, {}, input_us=delays)

    assert [each.kind for each in report.findings] == ["input_bound"]
    assert ["before the capture" in note for note in report.notes] == [True] * is_said
    fold(live := diagnose(simulate(2, 100)), SimpleNamespace(capture_id="c", directory="d"), report)
    assert [note for note in live.notes if "before the capture" in note] == report.notes


@pytest.mark.parametrize("slowdown", [{}, {1: 1.5}])
def test_uneven_batches_are_named_however_they_fell_in_the_window(tmp_path, slowdown):
    assert findings(tmp_path, earlier(any_length), slowdown) == [("imbalance", [], "more_work")]


def test_they_do_not_excuse_a_rank_that_is_far_later_than_they_could_make_it(tmp_path):
    assert findings(tmp_path, earlier(any_length), {1: 4})[0] == ("straggler", [1], None)


@pytest.mark.parametrize(
    "entry", [[10**30, 1, 1, 0, 0, [1] * 7], [1, 1e308, 1, 0, 0, [1] * 7], [1, 1, 1, 0, 0, [1, -1]], "text"]
)
def test_damaged_entries_lose_only_the_reason(tmp_path, entry):
    assert findings(tmp_path, [[entry] * 20] * 2, {1: 1.5}) == [("straggler", [1], None)]
