"""Which steps to split into phases. Level n takes one step in 2**n, and the same ones on every rank."""

import math

# What the agent's thread and the allowance for close looks leave of the budget, which is 0.3%.
_SHARE_OF_TIME = 0.0014
# The lowest share still measures a step every two seconds, so that each page has news of the phases.
_LOWEST_SHARE, _SHARE_IN_A_CLOSE_LOOK = 0.0004, 0.0026
# What the `phases` benchmark measures. An event's is an estimate.
_SECONDS_A_STEP, _SECONDS_A_MARK, _SECONDS_AN_EVENT = 160e-6, 4e-6, 10e-6
_SECONDS_TO_SWAP_PROBES, _SECONDS_UNMEASURED = 200e-6, 25e-6
_HIGHEST_LEVEL = 24


def affordable_level(
    mean_step_seconds: float, marks: int = 0, events: int = 0, *, steady: bool = False
) -> int:
    """The lowest level that keeps to the budget, for steps with so many changes of phase."""
    cost = _SECONDS_A_STEP + marks * _SECONDS_A_MARK + events * _SECONDS_AN_EVENT
    seconds = max(mean_step_seconds, 1e-9)
    budget = (_SHARE_OF_TIME if steady else _SHARE_IN_A_CLOSE_LOOK) * seconds
    if cost <= budget:  # The probes then stay in place.
        return 0
    if steady:
        budget = max(budget - _SECONDS_UNMEASURED, _LOWEST_SHARE * seconds)
    return min(math.ceil(math.log2((cost + _SECONDS_TO_SWAP_PROBES) / budget)), _HIGHEST_LEVEL)


def next_sampled_step(after: int, level: int) -> int:
    """The next step to sample, which is one in each block of 2**level.

    Its place varies, so that nothing periodic is always hit or always missed. It is also the choice of one
    half of the block, so ranks at different levels still have samples in common.
    """
    block = (after + 1) >> level
    while True:
        step = block
        for depth in range(level, 0, -1):
            mixed = (step * 64 + depth) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
            step = 2 * step + (((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 63) & 1)
        if step > after:
            return step
        block += 1
