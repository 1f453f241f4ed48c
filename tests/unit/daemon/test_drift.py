"""Lining up the ledgers of ranks whose step numbers have drifted apart."""

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import COLUMNS, Ledger
from gpuprof_daemon.diagnosis.drift import lined_up
from gpuprof_protos.formats.ledger import Notes


def ledger(rank, last_step, milestones, slow=()):
    steps = np.arange(1, last_step + 1)
    times, nothing = np.zeros((last_step, COLUMNS)), np.zeros(last_step)
    times[:, 0] = np.where(np.isin(steps, slow), 0.4, 0.1)
    return Ledger(rank, steps, times, nothing, nothing, nothing, notes=Notes(milestones={"0": milestones}))


def test_a_slow_step_is_kept_only_between_two_milestones_that_agree():
    leader = ledger(0, 70, [(32, 10), (96, 30), (160, 50)])
    behind = ledger(1, 64, [(32, 10), (96, 27), (160, 47)], slow=[16, 35, 55])

    _, shifted = lined_up([leader, behind])

    assert shifted.steps[shifted.times.sum(1) > 0.2].tolist() == [38]
