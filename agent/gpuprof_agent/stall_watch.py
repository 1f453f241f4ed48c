"""What a rank is doing when no step ends: working on something else, or standing still."""

import contextlib
import itertools
import time
from collections import deque
from pathlib import Path

from gpuprof_agent import collectives, stacks
from gpuprof_agent.phases import probes
from gpuprof_protos.page import GroupProgress
from gpuprof_protos.vitals import Group, Stall

_FRAMES = 24
_LOOKS_KEPT = 8
_DUMP_SPACING_SECONDS, _NCCL_STILL_SECONDS = 5.0, 7.0
# More than logging writes, and less than a checkpoint.
_PROGRESS_BYTES_A_BEAT = 1 << 18


class StallWatch:
    """Lives for one stall, and looks once a heartbeat."""

    def __init__(self, began_at: float) -> None:
        self._progress_at = began_at
        self._signs: tuple[int, list[GroupProgress]] | None = None
        self._written = _bytes_written()
        self._stacks: deque[list[str]] = deque(maxlen=_LOOKS_KEPT)
        self._dumped_at = 0.0
        self.positions: list[Group] | None = None

    def look(self, thread: int, groups: list[GroupProgress]) -> Stall:
        probes.put_in()
        now, signs, written = time.time(), (probes.calls, groups), _bytes_written()
        if self._signs is not None and signs != self._signs:
            self._progress_at, self.positions = now, None
        elif self._signs and self.positions is None and self._may_dump(now, groups):
            self.positions, self._dumped_at = collectives.positions(), now
        if written - self._written > _PROGRESS_BYTES_A_BEAT:
            self._progress_at = now
        self._signs, self._written = signs, written
        self._stacks.append(stacks.stack_of(thread, _FRAMES))
        moves = sum(before != after for before, after in itertools.pairwise(self._stacks))
        return Stall(self._progress_at, moves >= 3, self._stacks[-1])

    def _may_dump(self, now: float, groups: list[GroupProgress]) -> bool:
        """NCCL's dump races with its watchdog while operations still finish."""
        has_nccl = any(each.group.startswith("nccl") for each in groups)
        settled = not has_nccl or now - self._progress_at > _NCCL_STILL_SECONDS
        return settled and now - self._dumped_at > _DUMP_SPACING_SECONDS


def _bytes_written() -> int:
    with contextlib.suppress(OSError, IndexError, ValueError):
        return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])
    return 0
