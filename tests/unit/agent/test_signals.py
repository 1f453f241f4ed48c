"""A live signal that fails costs only itself. integration/agent/test_failing_signals.py has a real job."""

import os

import msgspec
import pytest

from gpuprof_agent import failure
from gpuprof_agent.steps.chores import Chores
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry.page_writer import PageWriter
from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.phases.sampler import Sampler
from gpuprof_agent.telemetry.publisher import Publisher
from gpuprof_agent.telemetry.signals.collectives import Collectives
from gpuprof_protos.formats import page


class Rank:
    def __init__(self, directory):
        self.path, self.writer = directory / "t.page", PageWriter(directory, "t")
        self.steps = Steps(self.writer.counters)
        self.publisher = Publisher(self.steps, Chores(self.steps), self.writer)
        self.writer.create_file()

    def stats_after(self, steps):
        for _ in range(steps):
            self.steps.boundary()
        self.publisher.publish()
        self.writer.copy_to_file()
        return msgspec.json.decode(page.STATS.payload(self.path.read_bytes()), type=page.Stats)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(failure, "failed_signals", {})
    monkeypatch.setattr(probes, "installed", True)
    monkeypatch.setattr(probes, "timeline", None)
    return lambda: Rank(tmp_path)


def explode(*_):
    raise ZeroDivisionError("planted")


def fills_and_raises(self, draft):
    draft.stats.groups = [page.GroupProgress("half written", 1, 1)]
    explode()


def overfills(self, draft):
    draft.stats.groups = [page.GroupProgress("x" * 5000, 1, 1)]


def fills_what_json_cannot_hold(self, draft):
    draft.stats.groups = {1, 2}


@pytest.mark.parametrize(
    ("method", "fault", "error"),
    [
        ("__init__", explode, "ZeroDivisionError: planted"),
        ("fill", fills_and_raises, "ZeroDivisionError: planted"),
        ("fill", overfills, "does not fit"),
        ("fill", fills_what_json_cannot_hold, "TypeError"),
    ],
)
def test_the_other_signals_are_published_and_nothing_of_the_failed_one(
    start, monkeypatch, caplog, method, fault, error
):
    monkeypatch.setattr(Collectives, method, fault)
    rank = start()

    first, second = rank.stats_after(5), rank.stats_after(5)

    assert list(first.failed_signals) == list(second.failed_signals) == ["collectives"]
    assert error in second.failed_signals["collectives"]
    assert first.groups == second.groups == []
    assert (sum(first.bucket_counts), sum(second.bucket_counts)) == (4, 9)
    assert len(caplog.records) == 1
    assert not failure.off_reason


def test_a_failed_signal_takes_its_probes_out_of_the_job(start):
    rank = start()
    rank.steps.boundary()
    assert probes.timeline
    failure.lose_signal("phases", ValueError())

    rank.stats_after(0)

    assert probes.timeline is None


def test_a_chore_that_fails_is_not_run_again(start, monkeypatch):
    calls = []
    monkeypatch.setattr(Sampler, "_may_sample", lambda _: calls.append(1) or explode())

    stats = start().stats_after(50)

    assert (list(stats.failed_signals), calls, stats.phase_seconds) == (["phases"], [1], [])
    assert sum(stats.bucket_counts) == 49


def test_the_errors_of_all_signals_fit_in_the_page(start):
    rank = start()
    for name in page.SIGNALS:
        failure.lose_signal(name, ValueError("\x01" * 9000))

    assert tuple(rank.stats_after(1).failed_signals) == page.SIGNALS


def test_the_pages_file_follows_its_counters_between_pages_and_is_made_whole_if_cut_short(start):
    rank = start()
    rank.stats_after(3)
    for cut_short in (False, True):
        rank.steps.boundary()
        if cut_short:
            os.truncate(rank.path, 100)
        rank.writer.copy_to_file()

        assert rank.path.read_bytes() == rank.writer.contents()
