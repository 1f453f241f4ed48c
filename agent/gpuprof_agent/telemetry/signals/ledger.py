"""The entries of the latest measured steps, and of slow steps from longer ago."""

from collections import deque
from typing import NamedTuple

from gpuprof_agent.runtime import gpu
from gpuprof_agent.telemetry.attention import LEAST_DELAY_SECONDS
from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.signal import Signal, Training
from gpuprof_agent.telemetry.work_log import WorkLog
from gpuprof_protos.formats import ledger
from gpuprof_protos.formats.ledger import (
    COMPILE,
    ENTRY_RECORDS,
    ESTIMATED,
    SLOW_FACTOR,
    SYNC,
    SYNC_IN_MODEL,
    Entry,
    Pause,
)
from gpuprof_protos.formats.page import Draft, Lines
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, GC, INPUT, OTHER, PHASES, WAIT

# Diagnosis counts a slow step once it has seen a usual one after it, which the first page may not hold.
_PAGES_FOR_A_DELAY = 2


class _Delay(NamedTuple):
    """A step that was slow by its wall time."""

    boundary: int
    seconds: float


class _SlowStep(NamedTuple):
    excess_seconds: float
    packed: bytes
    lines: Lines


class Ledger(Signal):
    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._recent: deque[bytes] = deque(maxlen=ledger.MOST_RECENT)
        self._slow: dict[int, _SlowStep] = {}
        self._work = WorkLog()
        self._delays: list[_Delay] = []
        self._usual = (0.0,) * len(PHASES)
        self._seen = self._offset = self._shift = self._pages_owed = 0

    def has_details(self, typical_seconds: float) -> bool:
        """Whether steps were slow by more than a hiccup, which can wait for the next page."""
        if probes.installed:
            self._note_delays(typical_seconds)
        if sum(delay.seconds - typical_seconds for delay in self._delays) >= LEAST_DELAY_SECONDS:
            self._pages_owed = _PAGES_FOR_A_DELAY
        self._pages_owed -= 1
        return self._pages_owed >= 0

    def fill(self, draft: Draft) -> None:
        if not draft.vitals.phases_on:
            self._delays.clear()
            return
        offset, self._offset = self._offset, self._steps.number_of(0)
        shift, self._shift = self._shift, self._steps.shifted_by
        if self._offset < offset or self._shift != shift:  # The old numbers now mean other steps.
            self._recent.clear()
            self._slow.clear()
            self._work = WorkLog()
        draft.notes.first_step = self._steps.number_of(1)
        self._add_slow_steps(draft)
        for entry in draft.measured:
            packed = self._complete(entry, draft)
            self._recent.append(packed)
            if slow := self._slow.get(entry.step):
                self._slow[entry.step] = slow._replace(packed=packed)
            elif sum(entry.phases) < SLOW_FACTOR * draft.typical_seconds:
                self._usual = entry.phases
            if entry.work and entry.step not in draft.pauses:
                self._work.add(entry.step, entry.work)
        draft.notes.work_levels = list(self._work.levels)
        # The one that costs least for its age goes, so that a long pause outlasts many hiccups.
        while len(self._slow) > ledger.MOST_SLOW:
            now = self._steps.number + 1
            del self._slow[
                min(self._slow, key=lambda step: self._slow[step].excess_seconds / max(now - step, 1))
            ]
        draft.entries = b"".join([*(slow.packed for slow in self._slow.values()), *self._recent])
        draft.slow_steps = list(self._slow)
        for step, slow in reversed(self._slow.items()):
            draft.add_sightings(step, slow.lines)

    def _note_delays(self, typical_seconds: float) -> None:
        seen, self._seen = self._seen, self._steps.timed
        durations, longest = self._steps.durations(seen, self._seen), SLOW_FACTOR * typical_seconds
        if durations and max(durations) > longest:
            numbered = enumerate(durations, self._seen - len(durations) + 1)
            self._delays += [_Delay(count, seconds) for count, seconds in numbered if seconds > longest]

    def _add_slow_steps(self, draft: Draft) -> None:
        """Keep every step that was slow by its wall time, whether or not its phases were measured."""
        steps, typical = self._steps, draft.typical_seconds
        self._note_delays(typical)
        delays, self._delays = self._delays, []
        self._attention.expect_again([delay.seconds - typical for delay in delays] if typical else [])
        for count, seconds in delays:
            if seconds > SLOW_FACTOR * typical > 0:
                step, excess = steps.number_of(count), seconds - typical
                lines, phases = draft.lines_of(step, seconds), list(self._usual)
                if sum(steps.host_durations(count - 1, count)) < typical + excess / 2:
                    # The host had run ahead of its GPU, and waits for it in a later step.
                    lines = [(("", SYNC), excess)]
                else:
                    phases[GC] = min(steps.collected_seconds(count), phases[GC] + excess)
                phases[_phase_of_excess(lines)] += max(0.0, seconds - sum(phases))
                saved = any(
                    steps.ended_at(count - 1) < at <= steps.ended_at(count) for at in probes.saves.copy()
                )
                if saved:
                    draft.pauses.setdefault(step, Pause.CHECKPOINT)
                entry = Entry(step, 0, ESTIMATED, 0, 0, tuple(phases))
                self._slow[step] = _SlowStep(excess, self._complete(entry, draft), lines)

    def _complete(self, entry: Entry, draft: Draft) -> bytes:
        pause: float = draft.pauses.get(entry.step, Pause.NONE)
        if not pause and (slow := self._slow.get(entry.step)):
            pause = ENTRY_RECORDS.unpack(slow.packed, 1, ENTRY_RECORDS.layout)[0].pause
        compiling = draft.compile_seconds.get(entry.step, 0.0)
        if pause or compiling:
            entry = entry._replace(pause=pause, compile_seconds=compiling)
        return ENTRY_RECORDS.pack(entry)


def _phase_of_excess(lines: Lines) -> int:
    """Guess from stack samples where a step that was not measured lost its time.

    Where they cannot tell work from waiting it is a wait, for which no rank is blamed. A rank waits for the
    others inside its backward pass, and on a GPU at any line that needs a result.
    """
    phase = lines[0][0][1] if lines and lines[0][1] else WAIT
    if phase == COMPILE:
        return FORWARD
    if phase in (SYNC, SYNC_IN_MODEL):
        return WAIT if probes.in_group else FORWARD
    may_wait = phase == BACKWARD or (gpu.training_device is not None and phase != INPUT)
    return WAIT if may_wait and probes.in_group else OTHER if phase == WAIT and not probes.in_group else phase
