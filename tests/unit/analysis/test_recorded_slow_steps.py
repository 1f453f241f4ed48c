"""Slow steps in a recording of ranks without GPUs, where scheduling can account for small differences."""

import numpy as np
import pytest

from gpuprof_analysis.diagnosis.speed.engine import account_for
from gpuprof_analysis.diagnosis.speed.ledger import COLUMNS, Ledger
from gpuprof_protos.formats.vitals import FORWARD, INPUT, WAIT


def recorded(rank, delay, period):
    steps, times = np.arange(1, 61), np.zeros((60, COLUMNS))
    times[:, FORWARD], times[steps % period == 5, WAIT if rank else INPUT] = 0.035, delay
    return Ledger(rank, steps, times, np.zeros(60), np.zeros(60), np.zeros(60, int), doubt=0.008)


@pytest.mark.parametrize(("delay", "period", "blamed"), [(0.15, 20, [[0]]), (0.05, 10, []), (0.15, 30, [])])
def test_only_long_delays_that_recur_are_beyond_what_scheduling_could_do(delay, period, blamed):
    account = account_for([recorded(rank, delay, period) for rank in range(3)], coupled=True, one_look=True)

    assert [each.ranks for each in account.findings] == blamed


@pytest.mark.parametrize("first", [0, 20, 52], ids=["at the start", "in the middle", "at the end"])
def test_one_spell_of_slow_steps_is_a_finding(first):
    ledgers = [recorded(rank, 0, 100) for rank in range(3)]
    for ledger in ledgers:
        ledger.times[first : first + 8, WAIT if ledger.rank else INPUT] = 0.15

    (finding,) = account_for(ledgers, coupled=True, one_look=True).findings

    assert (finding.ranks, finding.cause) == ([0], "input")
    assert finding.seconds_per_step == pytest.approx(8 * 0.15 / 60, rel=0.05)


def test_one_of_two_ranks_that_take_turns_is_not_blamed_for_having_had_more_of_them():
    own, nothing = np.array([[3, 3, 1, 3, 1, 3, 3, 1, 3], [1, 1, 3, 1, 3, 1, 1, 3, 1]]) / 10, np.zeros(9)
    times = np.zeros((2, 9, COLUMNS))
    times[..., FORWARD], times[..., WAIT] = own, own.max(0) - own
    ledgers = [Ledger(rank, np.arange(9), times[rank], nothing, nothing, np.zeros(9, int)) for rank in (0, 1)]

    (finding,) = account_for(ledgers, coupled=True, one_look=True).findings

    assert finding.rotating
