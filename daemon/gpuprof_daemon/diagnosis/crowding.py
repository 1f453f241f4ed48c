"""Allow for ranks that wait for a CPU. Such a rank is late in whichever phase it happens to be."""

import statistics
from collections.abc import Callable

from gpuprof_daemon.diagnosis.lateness import (
    NEARLY_ALWAYS,
    OWN_PHASES,
    WINDOW_SAMPLES,
    Phases,
    Step,
    judge_by,
    late_on,
    own_seconds,
)

_CROWDED_SHARE_OF_STEP = 0.05
# Sharing cores unevenly was seen to cost one phase of a healthy rank up to 18% of a step.
_CLEAR_SHARE_OF_STEP = 0.2

Delays = dict[int, float]
"""Each rank's seconds a step without a CPU."""


def slow_in_one_phase(steps: list[Step], delays: Delays) -> tuple[list[int], list[Step]] | None:
    """Where all are crowded, whole steps differ too much to compare, but a single phase can stand out."""
    usual_step = statistics.median(step.seconds for step in steps)
    if (
        len(steps) < WINDOW_SAMPLES
        or statistics.median(delays.values()) < _CROWDED_SHARE_OF_STEP * usual_step
    ):
        return None
    suspects = set(late_on(0.5, _judge_all(steps, lambda rank, split: own_seconds(split) - delays[rank])))
    for phase in OWN_PHASES if suspects else ():
        judged = _judge_all(steps, _phase_getter(phase))
        culprits = [
            rank
            for rank in late_on(NEARLY_ALWAYS, judged)
            if rank in suspects
            and statistics.median(step.lateness[rank] for step in judged) > _CLEAR_SHARE_OF_STEP * usual_step
        ]
        if culprits:
            return culprits, judged
    return None


def may_explain(cost: float, ranks: list[int], delays: Delays, *, is_steady: bool) -> bool:
    """The cost of rotation is the worst rank's on each step, which is a few times the mean."""
    return delay_of(ranks, delays) * (1.5 if is_steady and len(ranks) < len(delays) else 3) >= cost


def only_they_suffer(ranks: list[int], delays: Delays) -> bool:
    others = [delay for rank, delay in delays.items() if rank not in ranks]
    return len(others) > len(ranks) and statistics.median(others) < delay_of(ranks, delays) / 8


def delay_of(ranks: list[int], delays: Delays) -> float:
    return statistics.median(delays[rank] for rank in ranks)


def _judge_all(steps: list[Step], time_of: Callable[[int, Phases], float]) -> list[Step]:
    return [
        judge_by(
            step.phases,
            {rank: time_of(rank, split) for rank, split in step.phases.items()},
            _median_of_others,
        )
        for step in steps
    ]


def _phase_getter(phase: int) -> Callable[[int, Phases], float]:
    return lambda _, split: split[phase]


def _median_of_others(times: list[float]) -> float:
    """Of three ranks, the median is the slower of the slowest one's peers, and so has all their noise."""
    return statistics.median(times[:-1])
