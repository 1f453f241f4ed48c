"""The history's file: what it keeps, what damage costs, and when it is removed."""

import gzip
import os
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprof_agent.black_box.black_box import BlackBox
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry.page_writer import PageWriter
from gpuprof_client import Client, GpuprofError
from gpuprof_daemon.ranks.histories import opened
from gpuprof_protos.formats import history, history_files, page
from gpuprof_protos.formats.fate import LastWord, Leaving, Raised
from gpuprof_protos.system import cgroups
from tests.support.histories import END, IDENTITY, write_history
from tests.support.machine import ROOT

WEEK = 7 * 86400


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def failing(at=END):
    return LastWord(Leaving.EXCEPTION, at, 7, [Raised("ValueError", "no", ["f (/job/a.py:1)"])])


def test_a_week_is_kept_ever_more_coarsely_in_a_fixed_size(tmp_path):
    path = write_history(
        tmp_path, seconds=3 * WEEK, pace=lambda before_end: 0.1 if before_end < WEEK / 2 else 0.2
    )

    with opened(path) as reader:
        readings, steps = reader.readings(0), reader.steps()

    ages, gaps = END - readings["at"][1:], np.diff(readings["at"])
    assert (path.stat().st_size, reader.damage) == (history.SIZE, [])
    assert history.SIZE < 8e6
    assert (gaps[ages < 7200].max(), gaps[ages < WEEK].max(), ages.max() > 2.9 * WEEK) == (1, 60, True)
    assert len(steps) > 52_000
    assert set(np.diff(steps["step"])) == {1}
    (series,) = Client().history(folder=tmp_path).ranks
    assert np.nanmean(series.step_seconds[series.at < END - WEEK]) == pytest.approx(0.2)
    assert series.phases["backward"][-1] == pytest.approx(0.04)


def test_last_gives_only_the_end_but_in_full_detail(tmp_path):
    write_history(tmp_path, seconds=5000)

    (series,) = Client().history(folder=tmp_path, last_seconds=600, most_steps=10**6).ranks

    assert (series.at[0], len(series.at), len(series.single_steps)) == (END - 600, 601, 2401)


@pytest.mark.parametrize("filling", [b"\0", b"x"])
def test_a_damaged_block_costs_only_its_own_steps(tmp_path, filling):
    path = write_history(tmp_path, seconds=300)
    overwrite(path, history.STEP_RING.block(2).offset, filling * 100)

    result = Client().history(folder=tmp_path, most_steps=10**6)

    assert len(result.ranks[0].single_steps) == 1200 - 204
    assert result.notes == [f"in rank 0's history {path}, 1 of its 5 blocks of steps are damaged or missing"]


def test_a_torn_heartbeat_gives_the_one_before(tmp_path):
    path = write_history(tmp_path, seconds=34, word=None)
    overwrite(path, history.SLOT_OFFSETS[1] + history.PAGE_OFFSET + 70, b"torn")

    result = Client().history(folder=tmp_path)

    assert result.marks[0].step == 33 * 4
    assert list(np.diff(result.ranks[0].at)) == [1] * 33
    assert "one of its last two heartbeats is damaged" in result.notes[0]


def test_heartbeats_that_write_only_the_counters_leave_whole_and_current_pages(machine):
    writer = PageWriter(machine.home, "0123456789ab")
    writer.write_identity(IDENTITY)
    steps = Steps(writer.counters)
    box, seen = BlackBox(steps, writer, "0123456789ab"), []

    for step_seconds in (1, 2):
        writer.write(draft := page.Draft(page.Stats(step_seconds=step_seconds)))
        for _ in range(3):
            steps.boundary()
            box.beat(draft)
            with opened(next(machine.data_dir.glob("history/*.history"))) as reader:
                seen.append((reader.pages[-1].step, reader.pages[-1].stats.step_seconds, reader.damage))

    assert seen == [(step, 1 + (step > 3), []) for step in range(1, 7)]


def test_a_cut_file_still_names_the_crash(tmp_path):
    path = write_history(tmp_path, seconds=300, word=failing())
    os.truncate(path, history.RINGS_OFFSET + 5000)

    diagnosis = Client().diagnose_ended(folder=tmp_path)

    assert [each.condition for each in diagnosis.findings] == ["exception"]
    assert "it is cut short" in diagnosis.notes[0]


def test_a_damaged_last_word_is_not_taken_for_a_kill(tmp_path):
    overwrite(write_history(tmp_path), history.LAST_WORD.offset + 12, b"x")

    diagnosis = Client().diagnose_ended(folder=tmp_path)

    assert (diagnosis.verdict, diagnosis.findings) == ("too_little_data", [])
    assert "its last word is damaged" in diagnosis.notes[-1]


@pytest.mark.parametrize(
    ("offset", "data", "said"),
    [(0, b"PK", "it is not a history"), (8, b"\2", "it has version 2, and this release reads 1")],
)
def test_another_kind_of_file_is_refused_by_name(tmp_path, offset, data, said):
    overwrite(path := write_history(tmp_path), offset, data)

    with pytest.raises(GpuprofError, match=f"skipped the history {path}: {said}"):
        Client().diagnose_ended(folder=tmp_path)


@settings(max_examples=40)
@given(st.integers(0, history.RINGS_OFFSET + 9000), st.binary(min_size=1, max_size=5000), st.booleans())
def test_no_damage_changes_who_failed(tmp_path_factory, offset, data, cuts):
    folder = tmp_path_factory.mktemp("damage")
    path = write_history(folder, seconds=60, word=failing())
    os.truncate(path, offset) if cuts else overwrite(path, offset, data)

    try:
        marks = Client().history(folder=folder, most_steps=100).marks
    except GpuprofError as error:
        assert "skipped the history" in str(error)
    else:
        assert [mark.text for mark in marks] in (
            [],
            ["rank 0 failed, after step 7: it raised ValueError: no"],
        )


def test_attempts_are_kept_apart_and_an_earlier_launch_is_left_out(tmp_path):
    for rank in range(2):
        write_history(tmp_path, rank=rank, world_size=2, end=END - 5000, word=failing(END - 5000))
        write_history(
            tmp_path, rank=rank, world_size=2, end=END - 110, word=failing(END - 110) if rank else None
        )
        write_history(tmp_path, rank=rank, world_size=2, attempt=1)

    diagnosis, marks = Client().diagnose_ended(folder=tmp_path), Client().history(folder=tmp_path).marks

    assert (diagnosis.end.outcome, diagnosis.end.attempt) == ("finished", 1)
    assert [(each.attempt, each.ranks) for each in diagnosis.findings] == [(0, [1])]
    assert [(mark.kind, mark.at) for mark in marks] == [("crash", END - 110), ("restart", END - 100)]


def test_restarts_are_followed_when_each_node_counts_only_its_own(tmp_path):
    for counts, culprit, end in [((0, 0), 1, END - 220), ((0, 1), 0, END - 110), ((1, 1), None, END)]:
        for rank, count in enumerate(counts):
            word = failing(end) if rank == culprit else LastWord(Leaving.FINISHED, end, 400)
            write_history(
                tmp_path, rank=rank, world_size=2, host=f"n{rank}", attempt=count, end=end, word=word
            )

    diagnosis = Client().diagnose_ended(folder=tmp_path)

    assert (diagnosis.end.outcome, diagnosis.end.attempt, diagnosis.notes) == ("finished", 2, [])
    assert [(each.attempt, each.ranks) for each in diagnosis.findings] == [(1, [0]), (0, [1])]


def test_the_job_that_ended_last_is_the_default(tmp_path):
    write_history(tmp_path / "node 1", job_id="old", end=END - 500)
    write_history(tmp_path / "node 2" / "history", job_id="new", world_size=2)

    assert Client().diagnose_ended("old", folder=tmp_path).notes == []
    latest = Client().diagnose_ended(folder=tmp_path)
    assert (latest.job_id, latest.notes[0][:32]) == ("new", "no history of rank 1 was found; ")


def test_version_1_is_read(tmp_path):
    for packed in (ROOT / "tests/fixtures/history-v1").iterdir():
        (tmp_path / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))

    (finding,) = Client().diagnose_ended(folder=tmp_path).findings
    first, _ = Client().history(folder=tmp_path, most_steps=1000).ranks

    assert (finding.ranks, finding.condition, finding.step) == ([1], "signal", 250)
    assert (finding.location.function, finding.evidence[-1]) == (
        "segfault",
        "rank 0 lost the connection to a peer",
    )
    assert first.single_steps["step"].tolist() == list(range(2, 251))
    assert first.host_bytes[-1] > 1e8


def aged(folder, name, days, size=0):
    path = folder / name
    path.write_bytes(b"x" * size)
    os.utime(path, (time.time() - days * 86400,) * 2)
    return path


def test_old_histories_go_with_their_snapshots_but_never_our_own(tmp_path):
    for name, days in (
        ("a.history", 15),
        ("a.oom.pickle", 15),
        ("b.history", 13),
        ("own.history", 99),
        ("x", 99),
    ):
        aged(tmp_path, name, days)

    history_files.sweep(tmp_path, own=tmp_path / "own.history")

    assert sorted(os.listdir(tmp_path)) == ["b.history", "own.history", "x"]


def test_over_the_limit_the_oldest_jobs_go_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(history_files, "MOST_BYTES", 350_000)
    for name, days in (("new0", 1), ("new1", 1), ("old0", 2), ("old1", 2 + 5 / 86400)):
        aged(tmp_path, f"{name}.history", days, 100_000)

    history_files.sweep(tmp_path)

    assert sorted(os.listdir(tmp_path)) == ["new0.history", "new1.history"]


@pytest.mark.parametrize(
    ("membership", "counter"),
    [
        ("0::/slurm/job_7\n", "slurm/job_7/memory.events"),
        ("0::/outside/our/container\n", "memory.events"),
        ("4:cpu,memory:/job\n0::/\n", "memory/job/memory.oom_control"),
    ],
)
def test_the_oom_killers_count_is_found_in_either_version_of_cgroups(
    tmp_path, monkeypatch, membership, counter
):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    cgroups.MEMBERSHIP.write_text(membership)
    (tmp_path / counter).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / counter).write_text("oom_kill_disable 0\noom 9\noom_kill 3\noom_group_kill 0\n")

    assert cgroups.read_oom_kills(cgroups.oom_kill_counter()) == 3
