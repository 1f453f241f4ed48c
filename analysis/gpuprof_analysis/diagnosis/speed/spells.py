"""Find the spells in which a job is slower for many steps on end, and then recovers.

The latest steps may fall between two of them, and would then look healthy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import Flags, Floats, Ints, a_few
from gpuprof_analysis.diagnosis.speed.noise import FEWEST_STEPS, SLOWER_IN_A_SPELL, costs_enough
from gpuprof_analysis.diagnosis.speed.rises import quantile
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_analysis.diagnosis.speed.window import RANKS_ASKED
from gpuprof_protos.formats.ledger import MOST_RECENT, SLOW_FACTOR
from gpuprof_protos.formats.vitals import Span

LONGEST_RUN = 4
"""One delay can reach other ranks a step or two later. More slow steps in a row are a change of pace."""
TIMES_FOR_A_RATE = 3
"""Twice can be chance, so a rate is taken from the gaps only from the third time."""
# A rank that holds its pace adds a span this often. Only some of the spells that are shorter would fill one.
_SPAN_SECONDS = 5.0
# The shortest spell that sampling finds has five entries, and can reach one gap further at each end.
_MOST_NOT_ENTERED = 1.5
# It takes three to make a finding, which is then a one in a thousand chance.
_CHANCE_OF_A_FALSE_SPELL = 0.1


@dataclass
class Spell:
    first_step: int
    last_step: int
    seconds: float
    """What its steps lost in all."""

    @property
    def steps(self) -> int:
        return self.last_step - self.first_step + 1

    def holds(self, table: Table) -> Flags:
        return np.asarray((table.steps >= self.first_step) & (table.steps <= self.last_step))

    def has_ended(self, table: Table) -> bool:
        return bool(self.last_step < table.steps[-1])


def find_spells(table: Table, walls: Floats, is_usual: Flags) -> list[Spell]:
    """The spells, if they recur. `walls` has the table's step times, less what their work explains."""
    measured, spans = walls[is_usual & table.shared], table.ledgers[0].history()
    if len(measured) < FEWEST_STEPS or not spans:
        return []
    # The history knows nothing of batches.
    is_even = not costs_enough(np.ptp(table.seconds_for_work.max(0)[table.shared]) / 4, table.usual_wall[0])
    # A spell may fill most of the table, but then the latest steps or the history tell.
    paces = np.median(measured), np.median(measured[-2 * FEWEST_STEPS :])
    pace = min(*map(float, paces), quantile(spans, 1 / 3) if is_even else np.inf)
    positions, is_calm = np.flatnonzero(is_usual), is_usual & table.shared
    by_luck = _longest_by_luck(rises := walls[positions] / pace)
    runs = [positions[run] for run in _runs_above(rises) if len(positions[run]) > by_luck]
    for run in runs:
        is_calm[run] = False
    mean = float(walls[is_calm].mean()) if is_calm.sum() >= FEWEST_STEPS else pace
    found = [spell for run in runs for spell in _in_entries(table, run, walls - mean)]
    is_raised = walls > pace * (1 + SLOWER_IN_A_SPELL / 2)
    # Where a third of single steps are as slow, the typical one of a span often is by chance.
    for blurred in _in_history(spans if is_even and by_luck < 1.5 * LONGEST_RUN else (), pace, mean):
        # Neighbouring spans can each hold a short spell of their own.
        seen = is_raised[(spell := _trimmed(blurred, table, is_raised)).holds(table)]
        if seen.sum() >= len(seen) * 3 / 4:
            found.append(spell)
    spells = _merged(found)
    return _if_they_recur(_priced_by_spans(spells, spans, mean, table, ~is_usual), table, pace)


def lacked_cpus(spells: Sequence[Spell], table: Table) -> bool:
    """Whether a rank waited for a CPU in these spells for long enough to explain much of them."""
    for ledger in a_few(table.ledgers, RANKS_ASKED):
        if spans := ledger.history():
            usual = quantile(spans, 1 / 3, lambda span: span.cpu_delay_seconds / span.steps)
            during = [span for span in spans if any(_overlap(span, spell) for spell in spells)]
            delay = sum(span.cpu_delay_seconds - usual * span.steps for span in during)
            # A rank that waits for another is not runnable, so it shows only a part of the shortage.
            if delay > sum(spell.seconds for spell in spells) / 4:
                return True
    return False


def _runs_above(rises: Floats) -> Iterator[slice]:
    """A run ends only when half of its rise has gone, or jitter would cut one spell into many."""
    edges = np.flatnonzero(np.diff(rises > 1 + SLOWER_IN_A_SPELL / 2, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        if np.median(rises[start:stop]) > 1 + SLOWER_IN_A_SPELL:
            yield slice(start, stop)


def _longest_by_luck(rises: Floats) -> int:
    """Where many steps outside the runs are slower too, so many of them can follow each other by chance."""
    runs = list(_runs_above(rises))
    # Before the first run the job may have had another pace.
    first = next((run.start for run in runs if run.stop - run.start > LONGEST_RUN), 0)
    is_raised = rises[first:] > 1 + SLOWER_IN_A_SPELL / 2
    for longest in range(LONGEST_RUN, len(rises)):
        in_runs = sum(run.stop - run.start for run in runs if run.stop - run.start > longest)
        share = (is_raised.sum() - in_runs) / (len(is_raised) - in_runs + 1)
        if len(rises) * share ** (longest + 1) < _CHANCE_OF_A_FALSE_SPELL:
            return longest
    return len(rises)


def _in_entries(table: Table, run: Ints, lost: Floats) -> Iterator[Spell]:
    """Old slow steps are neighbours in the table, however many steps lay between them."""
    sampling = int(np.median(np.diff(table.steps[table.shared][-2 * FEWEST_STEPS :])))
    # Between two steps that were entered for being slow, any other slow one would have been entered too.
    most_gap = np.where(table.shared[run[:-1]] | table.shared[run[1:]], LONGEST_RUN * sampling, 1)
    for part in np.split(run, np.flatnonzero(np.diff(table.steps[run]) > most_gap) + 1):
        if len(part) > LONGEST_RUN:
            first, last = int(table.steps[part[0]]), int(table.steps[part[-1]])
            count = (last - first) * len(part) / (len(part) - 1)
            yield Spell(first, last, count * float(lost[part].mean()))


def _in_history(spans: Sequence[Span], pace: float, mean: float) -> Iterator[Spell]:
    for run in _runs_above(np.array([span.seconds / span.steps / mean for span in spans])):
        first, last, seconds = spans[run][0], spans[run][-1], sum(span.seconds for span in spans[run])
        # A pause lifts only the mean step.
        slower = sum(
            span.steps for span in spans[run] if span.typical_seconds > pace * (1 + SLOWER_IN_A_SPELL)
        )
        # A job that began slowly has not had a spell.
        if slower > LONGEST_RUN and run.start and seconds > _SPAN_SECONDS:
            lost = seconds - mean * sum(span.steps for span in spans[run])
            yield Spell(first.first_step, last.first_step + last.steps - 1, lost)


def _merged(spells: Sequence[Spell]) -> list[Spell]:
    """The table may have forgotten a spell's start, and the history blurs its edges."""
    merged: list[Spell] = []
    for spell in sorted(spells, key=lambda each: each.first_step):
        if not merged or spell.first_step > merged[-1].last_step + LONGEST_RUN:
            merged.append(spell)
            continue
        last = merged[-1]
        is_apart = spell.first_step > last.last_step
        last.seconds = last.seconds + spell.seconds if is_apart else max(last.seconds, spell.seconds)
        last.last_step = max(last.last_step, spell.last_step)
    return merged


def _trimmed(spell: Spell, table: Table, is_raised: Flags) -> Spell:
    """The spell without the steps at its edges that the table shows to be usual."""
    inside = spell.holds(table)
    raised, calm = table.steps[inside & is_raised], table.steps[inside & ~is_raised]
    if not len(raised):
        return spell
    first = calm[calm < raised[0]].max(initial=spell.first_step - 1) + 1
    last = calm[calm > raised[-1]].min(initial=spell.last_step + 1) - 1
    return Spell(int(first), int(last), spell.seconds)


def _priced_by_spans(
    spells: Sequence[Spell], spans: Sequence[Span], mean: float, table: Table, is_slow: Flags
) -> list[Spell]:
    """Sampling can miss a spell's edges, or make one up from luck. The spans have the time of all steps."""
    if len(spells) < TIMES_FOR_A_RATE:
        return []
    steps, lost = table.steps[is_slow], table.times[0, is_slow].sum(-1) - mean
    is_inside = np.any([spell.holds(table) for spell in spells], axis=0)[is_slow]
    lost[is_inside & ~table.pauses[:, is_slow].any(0)] = 0
    by_spans = np.zeros(len(spells))
    for span in spans:
        if (shares := np.array([_overlap(span, spell) for spell in spells])).any():
            others = lost[(steps >= span.first_step) & (steps < span.first_step + span.steps)].sum()
            by_spans += (span.seconds - mean * span.steps - others) * shares / shares.sum()
    # An old span can also hold spells and pauses that are forgotten.
    return [
        Spell(spell.first_step, spell.last_step, min(seconds, _MOST_NOT_ENTERED * spell.seconds))
        for spell, seconds in zip(spells, by_spans.tolist(), strict=True)
        if seconds > spell.seconds / 2 > 0
    ]


def _if_they_recur(spells: list[Spell], table: Table, pace: float) -> list[Spell]:
    ended = [spell for spell in spells if spell.has_ended(table)]
    # One that outlasts the others by far is there to stay.
    if len(ended) < TIMES_FOR_A_RATE or spells[-1].steps > SLOW_FACTOR * max(
        each.steps for each in spells[:-1]
    ):
        return []
    # Before the measured steps, short spells are partly forgotten.
    since = min(ended[-TIMES_FOR_A_RATE].first_step, table.steps[table.shared][-MOST_RECENT:][0])
    first, *later = (spell for spell in ended if spell.first_step >= since)
    cost = sum(spell.seconds for spell in later) / (later[-1].last_step - first.last_step)
    return spells[spells.index(first) :] if costs_enough(cost, pace) else []


def _overlap(span: Span, spell: Spell) -> int:
    ends = span.first_step + span.steps, spell.last_step + 1
    return max(min(ends) - max(span.first_step, spell.first_step), 0)
