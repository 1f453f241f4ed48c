"""How long each rank waited in the matched collectives, and how long it kept others waiting."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuprof_analysis.ranks.matching import Match
from gpuprof_analysis.summary import Union


@dataclass
class Waiting:
    wait_ns: int = 0
    transfer_ns: int = 0
    collectives: int = 0
    times_last: int = 0
    caused_ns: int = 0
    """The longest wait in each collective that this rank started last."""
    by_step: Counter[int | None] = field(default_factory=Counter)
    """Waits that run at once count once. Steps are numbered as on one rank, the same for all."""
    by_own_step: Counter[int | None] = field(default_factory=Counter)


def add_up_waiting(matches: Sequence[Match]) -> dict[int, Waiting]:
    """By member."""
    totals: dict[int, Waiting] = defaultdict(Waiting)
    waits = defaultdict(list)
    for match in matches:
        step, longest = match.parts[0].collective.step, 0
        for part in match.parts:
            wait, total = match.wait_ns(part), totals[part.member]
            total.wait_ns += wait
            total.transfer_ns += part.collective.duration_ns - wait
            total.collectives += 1
            waits[part.member].append((part.start, wait, step, part.collective.step))
            longest = max(longest, wait)
        if longest:
            totals[match.last.member].times_last += 1
            totals[match.last.member].caused_ns += longest
    for member, spans in waits.items():
        covered = Union()
        for start, wait, step, own_step in sorted(spans, key=lambda span: span[0]):
            before = covered.length
            covered.add(start, start + wait)
            totals[member].by_step[step] += covered.length - before
            totals[member].by_own_step[own_step] += covered.length - before
    return dict(totals)
