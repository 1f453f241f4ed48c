"""The memory signal: what it reads, what it leaves out, and how much it keeps."""

import mmap
import os

import psutil
import pytest

from gpuprof_agent.runtime.resident import Resident
from gpuprof_agent.steps.chores import Chores
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry.point_log import PointLog
from gpuprof_agent.telemetry.signal import Training
from gpuprof_agent.telemetry.signals import memory
from gpuprof_protos.formats import memory_log
from gpuprof_protos.formats.memory_log import MOST_POINTS, POINT, Point
from gpuprof_protos.formats.page import Draft
from gpuprof_protos.system import cgroups, memory_room

MIB = 1 << 20


class Rank:
    """Takes a step a second, with a heartbeat after each."""

    def __init__(self, monkeypatch):
        self.anonymous, self.captured, self.room_readings = 100 * MIB, [], 0
        self.steps = Steps(memoryview(bytearray(40)).cast("q"), lambda: (self.steps.count + 100) * 10**9)
        self.signal = memory.Memory(Training(self.steps, Chores(self.steps), None, lambda: False))
        monkeypatch.setattr(Resident, "read", lambda _: (self.anonymous + MIB, self.anonymous))
        monkeypatch.setattr(memory_room, "of_machine", self._read_room)

    def _read_room(self):
        self.room_readings += 1
        return 0, 0

    def beat(self):
        draft = Draft()
        draft.vitals.captured_steps = self.captured
        self.signal.fill(draft)
        return draft

    def run(self, steps, growth=0):
        for _ in range(steps):
            self.anonymous += growth
            self.steps.boundary()
            draft = self.beat()
        return list(map(Point._make, POINT.iter_unpack(memory_log.decode(draft.memory).points)))


def test_resident_memory_is_given_on_a_heartbeat_without_a_step(monkeypatch):
    rank = Rank(monkeypatch)
    rank.run(10)
    rank.anonymous = 500 * MIB

    assert rank.beat().host_bytes == 501 * MIB


def test_what_a_capture_takes_is_not_logged(monkeypatch):
    rank = Rank(monkeypatch)
    rank.run(10)
    rank.captured = [(11, 20)]
    rank.run(10, growth=50 * MIB)

    assert {point.host_floor for point in rank.run(10)} == {100 * MIB}
    assert rank.run(1, growth=MIB)[-1].host_floor == 101 * MIB


def test_only_a_rank_that_grows_reads_its_limits_and_not_often(monkeypatch):
    rank = Rank(monkeypatch)
    rank.run(60)
    assert rank.room_readings == 0

    rank.run(60, growth=20 * MIB)

    assert rank.room_readings == 4


def test_a_mapped_file_is_resident_but_not_anonymous(tmp_path):
    (path := tmp_path / "data").write_bytes(bytes(32 * MIB))
    reader = Resident()
    before = reader.read()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert not any(mapped[:: mmap.PAGESIZE])
        resident, anonymous = reader.read()
        assert resident == pytest.approx(psutil.Process().memory_info().rss, abs=4 * MIB)

    assert resident - before[0] > 24 * MIB > anonymous - before[1]


def test_a_descriptor_that_the_job_has_reused_is_left_to_it(tmp_path):
    (path := tmp_path / "shard").write_text("the job's own data")
    reader = Resident()
    reader.read()
    with path.open() as file, open(os.dup2(file.fileno(), reader._descriptor)) as reused:
        assert reader.read()[0] == pytest.approx(psutil.Process().memory_info().rss, abs=4 * MIB)
        assert reused.read() == "the job's own data"


def test_the_log_reaches_back_a_day_in_order_and_in_under_5_kib():
    log = PointLog()
    for second in range(100_000):
        log.add(second, second, 0, second, 0)

    points = list(map(Point._make, POINT.iter_unpack(log.pack())))

    assert [point.host_floor for point in points] == sorted({point.boundaries for point in points})
    assert points[-1].at - points[0].at > 86400
    empty = memory_log.MemoryLog(0, memory_log.HostRoom(), memory_log.DeviceRoom(), b"")
    assert len(points) <= MOST_POINTS <= (5120 - len(memory_log.encode(empty))) // POINT.size


@pytest.mark.parametrize(
    ("limit", "usage", "prefix", "none"),
    [
        ("memory.max", "memory.current", "", "max"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_", "9223372036854771712"),
    ],
)
def test_the_cgroup_with_the_least_room_counts_and_cached_files_are_room(
    tmp_path, monkeypatch, limit, usage, prefix, none
):
    folders = [tmp_path / name for name in ("task", "step", "job")]
    for folder, sizes in zip(folders, [(none, 100), (800, 200), (1000, 900)], strict=True):
        folder.mkdir()
        (folder / limit).write_text(f"{sizes[0]}\n")
        (folder / usage).write_text(f"{sizes[1]}\n")
        (folder / "memory.stat").write_text(f"{prefix}inactive_file 30\n{prefix}active_file 20\n")

    monkeypatch.setattr(cgroups, "memory_folders", lambda: folders)
    assert memory_room.of_cgroup() == (1000, 150, folders[2].stat().st_ino)
    monkeypatch.setattr(cgroups, "memory_folders", lambda: folders[:1])
    assert memory_room.of_cgroup() == (0, 0, 0)
