"""A steady job is watched little and published on every fifth heartbeat, and news on the next one."""

import math
import random
import time
from unittest import mock

import pytest

from gpuprof_agent import failure
from gpuprof_agent.runtime import gc_clock, out_of_memory
from gpuprof_agent.steps.chores import Chores
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry import span_log
from gpuprof_agent.telemetry.page_writer import PageWriter
from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.publisher import Publisher
from gpuprof_agent.telemetry.signals import functions
from gpuprof_agent.telemetry.signals.memory import Memory
from gpuprof_agent.telemetry.stack_samples import Seen
from gpuprof_protos.formats import page
from gpuprof_protos.formats.ledger import ENTRY_RECORDS, SYNC
from gpuprof_protos.formats.manifest import RECORDING
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, GC, INPUT, MOST_SPANS, PHASES, Span, unpack_spans

USUAL = [0.1] * 10


class Rank:
    def __init__(self, directory, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        self.writer = PageWriter(directory, "t")
        self.steps = Steps(self.writer.counters, lambda: round(self.now * 1e9))
        self.publisher = Publisher(self.steps, Chores(self.steps), self.writer)

    def publishes_after(self, durations=USUAL, idle=0.0):
        for seconds in durations:
            self.now += seconds
            self.steps.boundary()
        self.now += idle
        before = self.publisher.latest
        self.publisher.beat()
        return self.publisher.latest is not before


@pytest.fixture
def new(tmp_path, monkeypatch):
    monkeypatch.setattr(failure, "failed_signals", {})
    monkeypatch.setattr(probes, "installed", True)
    monkeypatch.setattr(probes, "timeline", None)
    monkeypatch.setattr(out_of_memory, "observer", None)
    return Rank(tmp_path, monkeypatch)


@pytest.fixture
def steady(new):
    """It has just published, so only news makes any of its next four heartbeats publish."""
    for _ in range(30):
        new.publishes_after()
    assert any(new.publishes_after() for _ in range(5))
    return new


def test_a_new_rank_publishes_on_every_heartbeat(new):
    assert all(new.publishes_after() for _ in range(15))


def test_a_steady_rank_beats_and_reads_its_memory_between_its_pages(steady, monkeypatch):
    readings, published, beats = [], [], set()
    monkeypatch.setattr(Memory, "_add", lambda self, count, *_: readings.append(count))

    for _ in range(10):
        published.append(steady.publishes_after())
        beats.add(steady.writer.counters[page.HEARTBEAT_NS])

    assert published == [False, False, False, False, True] * 2
    assert (len(beats), len(set(readings))) == (10, 10)
    assert sum(steady.publisher.latest.stats.bucket_counts) == steady.steps.count - 1
    assert not failure.failed_signals


def test_a_slow_step_is_published_at_once_and_so_are_the_steps_after_it(steady):
    assert steady.publishes_after([0.1, 0.1, 0.8])
    assert steady.steps.number in steady.publisher.latest.slow_steps
    assert [steady.publishes_after() for _ in range(2)] == [True, False]


def test_a_hiccup_waits_for_the_next_page_and_is_not_put_down_to_later_collections(new):
    short = [0.02] * 50
    for _ in range(30):
        new.publishes_after(short)
    assert any(new.publishes_after(short) for _ in range(5))

    assert not new.publishes_after([0.06, *short])
    gc_clock.total_ns[0] += 10**8
    assert any(new.publishes_after(short) for _ in range(4))

    latest = new.publisher.latest
    slow = ENTRY_RECORDS.unpack(latest.entries, 1000, ENTRY_RECORDS.layout)[0]
    assert latest.slow_steps == [slow.step]
    assert (sum(slow.phases), slow.phases[GC]) == (pytest.approx(0.06), 0)


def test_each_slow_step_has_the_collections_that_ran_in_it(steady):
    steady.publishes_after([0.5])
    gc_clock.total_ns[0] += 3 * 10**8
    assert steady.publishes_after([0.5, 0.1, 0.5, *USUAL])

    slow = ENTRY_RECORDS.unpack(steady.publisher.latest.entries, 1000, ENTRY_RECORDS.layout)
    assert [each.phases[GC] for each in slow[:3]] == [0, pytest.approx(0.3), 0]


def test_a_host_that_ran_ahead_of_a_slow_step_is_known_to_have_waited_without_a_sample(steady):
    steady.steps.start_true_time()
    for seconds in [2.0, *USUAL]:
        steady.now += 0.1
        steady.steps.boundary()
        steady.steps.add_true_time(steady.steps.count, [seconds])

    assert steady.publishes_after([])
    (seen,) = (each for each in steady.publisher.latest.notes.sightings if each.step)
    assert (seen.phase, seen.seconds) == (SYNC, pytest.approx(1.9))


@pytest.mark.parametrize("period", range(3, 12))
def test_a_periodic_task_is_never_the_typical_step(new, period):
    for _ in range(400 // period):
        new.publishes_after([0.02] * (period - 1) + [0.04])
        assert new.steps.count < 3 or new.steps.typical_seconds() == pytest.approx(0.02)


@pytest.mark.parametrize(("step", "gap"), [(0.02, math.inf), (0.1, math.inf), (0.5, 0.4)])
def test_stacks_are_sampled_closely_at_first_and_then_with_the_time_that_measuring_leaves(new, step, gap):
    gaps = []
    for _ in range(30):
        new.publishes_after([step] * round(1 / step))
        gaps.append(new.publisher.sample_seconds)

    assert (set(gaps[:15]), set(gaps[20:])) == ({0.2}, {gap})


@pytest.mark.parametrize(("delay", "beats"), [(0.4, 10), (1.0, 25), (5.0, 0)])
def test_stacks_are_sampled_closely_while_a_short_delay_could_recur_at_a_cost(steady, delay, beats):
    steady.publishes_after([0.1 + delay, *USUAL])
    gaps = [(steady.publishes_after(), steady.publisher.sample_seconds)[1] for _ in range(40)]

    assert gaps.count(0.2) == pytest.approx(beats, abs=1)


def test_many_short_delays_are_sampled_as_closely_as_one_long_one(new):
    for _ in range(30):
        new.publishes_after([0.02] * 50)

    new.publishes_after([*[0.02] * 20, 0.1] * 2)

    assert new.publisher.sample_seconds == 0.2


def test_delays_do_not_pile_up_once_the_phases_have_failed(steady):
    failure.lose_signal("phases", ValueError())
    steady.publishes_after([0.8, *USUAL])

    assert sum(steady.publishes_after() for _ in range(11)) == 3


@pytest.mark.parametrize("steps", [[0.125] * 8, [0.05] * 20], ids=["slower", "faster"])
def test_a_change_of_pace_is_followed_closely_until_it_is_the_usual_pace(steady, steps):
    beats = [(steady.publishes_after(steps), steady.publisher.sample_seconds) for _ in range(35)]

    assert set(beats[:15]) == {(True, 0.2)}
    assert sum(published for published, _ in beats[-10:]) == 2


def test_a_change_of_pace_drops_the_samples_from_before_it_and_keeps_those_since(new):
    def train(seconds, steps):
        for _ in range(steps):
            for _ in range(2):
                new.now += seconds / 2
                new.publisher.sample(0.0)
            new.steps.boundary()
            new.publisher.beat()
        return new.publisher.latest.notes.samples

    assert train(0.3, 80) == 100
    assert train(0.5, 18) == pytest.approx(2 * 18, abs=2)


@pytest.mark.parametrize(
    ("looks", "late", "phase"),
    [
        ({0.2: INPUT, 1.25: BACKWARD}, 0, INPUT),
        ({0.02: FORWARD, 1.25: BACKWARD}, 0, None),
        ({1.25: FORWARD}, 0, None),
        ({0.11: INPUT}, 0, INPUT),
        ({0.2: INPUT, 1.0: BACKWARD}, 0, BACKWARD),
        ({0.2: INPUT, 1.25: BACKWARD}, 0.8, BACKWARD),
    ],
)
def test_a_sample_at_the_edge_of_a_slow_step_says_nothing_about_its_delay(
    steady, monkeypatch, looks, late, phase
):
    steady.publisher.sample(0)
    steady.publishes_after()
    began = steady.now
    for after, seen_in in looks.items():
        monkeypatch.setattr(functions, "look_at", mock.Mock(return_value=Seen(seen_in, "", False, False)))
        steady.now = began + after
        steady.publisher.sample(late * (after > 1))

    assert steady.publishes_after([began + 1.3 - steady.now])
    slow = [each for each in steady.publisher.latest.notes.sightings if each.step == steady.steps.number]
    assert next((each.phase for each in slow if each.seconds), None) == phase


def restless_steps(beat):
    return [0.125] * 8 if beat // 4 % 2 else [0.08] * 12


def test_a_job_that_never_settles_is_watched_closely_for_a_small_part_of_its_time(steady):
    close = []
    for beat in range(1500):
        steady.publishes_after(restless_steps(beat))
        close.append(steady.publisher.sample_seconds == 0.2)

    assert all(close[10:90])
    assert sum(close[150:]) / 1350 == pytest.approx(1 / 15, abs=0.015)


def test_a_job_with_many_slow_steps_costs_little_more_and_still_gets_a_close_look_when_it_slows(steady):
    beats = [
        (steady.publishes_after([0.1] * 7 + [0.3]), steady.publisher.sample_seconds == 0.2)
        for _ in range(1200)
    ]
    pages, close = (sum(each) / 1000 for each in zip(*beats[200:], strict=True))

    assert pages - 1 / 5 + 2 * close <= 0.21
    assert all(steady.publishes_after([0.125] * 8) for _ in range(15))


def test_a_job_whose_pace_wanders_still_gets_a_close_look_when_it_slows(steady):
    for beat in range(600):
        steady.publishes_after([0.105] * 10 if beat // 4 % 2 else [0.095] * 10)

    assert all(steady.publishes_after([0.15] * 7) for _ in range(15))


def test_a_job_that_numbers_its_steps_by_its_tokens_is_not_published_on_every_heartbeat(steady):
    def publishes():
        steady.steps.number += 4096
        return steady.publishes_after()

    assert sum([publishes() for _ in range(800)][300:]) <= 500 * (1 / 5 + 0.2)
    steady.publishes_after([0.11] * 7)
    assert steady.publisher.sample_seconds == 0.2, "the pages have left nothing for a close look"


def test_a_pause_is_watched_on_every_heartbeat_until_it_ends(steady):
    assert [steady.publishes_after([], idle=1.1) for _ in range(5)] == [False, True, True, True, True]
    assert steady.publisher.latest.vitals.stall
    assert steady.publishes_after()
    assert not steady.publisher.latest.vitals.stall


@pytest.mark.parametrize(
    "event",
    [
        lambda rank: rank.publisher.note_window(page.WindowStatus(phase=RECORDING)),
        lambda rank: failure.lose_signal("compiles", ValueError()),
        lambda rank: setattr(rank.steps, "number", 5000),
        lambda rank: setattr(out_of_memory.observer, "_error", page.OutOfMemory(1, 1, 1, 0, 1, 1, 1)),
    ],
    ids=["capture", "failed signal", "renumbering", "out of memory"],
)
def test_other_news_is_published_at_once(steady, event):
    event(steady)

    assert steady.publishes_after()


def test_a_full_log_of_spans_keeps_a_change_of_pace_and_compares_only_new_neighbours(monkeypatch):
    log, noise, compared, loss = span_log.SpanLog(), random.Random(0), [], span_log._loss
    monkeypatch.setattr(span_log, "_loss", lambda *pair: compared.append(pair) or loss(*pair))

    for index in range(2000):
        pace = (0.1 if index < 700 else 0.13) * noise.uniform(0.99, 1.01)
        log.add(Span(10 * index + 1, 10, 10, index, 10 * pace, pace, 0, 0, 0, 0, (0.0,) * len(PHASES)))

    spans = unpack_spans(log.pack())
    assert (len(spans), sum(span.steps for span in spans)) == (MOST_SPANS, 20_000)
    assert next(span.first_step for span in spans if span.typical_seconds > 0.11) == 7001
    assert len(compared) < 3 * 2000
