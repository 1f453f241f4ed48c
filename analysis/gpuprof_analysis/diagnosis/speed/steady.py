"""Find the causes that cost time in a job's usual steps, looking further back if those are uneven."""

import numpy as np

from gpuprof_analysis.diagnosis.speed import device_syncs, imbalance, late_ranks, noise, waste
from gpuprof_analysis.diagnosis.speed.ledger import Account, Floats, SpeedFinding
from gpuprof_analysis.diagnosis.speed.window import Window
from gpuprof_protos.formats.vitals import FORWARD, PHASES

# Two looks at one fault differ by less than this share of its cost, or this many of its standard errors.
_SAME_COST, _ERRORS = 1 / 3, 3
# A delay in one step of eight is then suspected, and a rarer one that matters makes slow steps.
_STEPS_TO_CLEAR = 48


def account_for(window: Window) -> tuple[Window, Account]:
    """The account of the usual steps, and the window that it rests on.

    A delay that comes only every few steps, as from a loader's workers, needs many steps to be told from
    noise. A new fault needs few, or the steps before it would hide it. So the longer look must bear out all
    that the shorter one has found.
    """
    account = _find_causes(window)
    if window.noise.one_look and not account.findings:
        again = window.latest(len(window.steps), noise.Noise(one_look=True, is_lenient=True))
        account.suspected = next(iter(_find_causes(again).findings), None)
    walls = window.times.sum(-1).mean(0)
    if window.noise.one_look or not (noise.is_uneven(walls, window.usual_seconds) or _hides_a_loss(window)):
        return window, account
    wide, wider = _look_back(window, window.noise)
    if wider.findings and all(_bears_out(wider, each, window) for each in account.findings):
        wider.newly_late |= account.newly_late.difference(*(each.ranks for each in wider.findings))
        return wide, wider
    if not (account.findings or account.unseen or account.newly_late or account.has_unpriced_work):
        if suspected := _look_back(window, noise.Noise(is_lenient=True))[1].findings:
            account.unseen.append(f"too few steps have been measured to be sure that {suspected[0].summary}")
        elif _may_have_missed_a_delay(window, wide):
            account.unseen.append("some steps take longer, but too few have been measured to say why")
    return window, account


def _look_back(window: Window, judge: noise.Noise) -> tuple[Window, Account]:
    """Account for the steps since the last change in the job's pace, or in anything that is found."""

    def unchanged_for(series: Floats) -> int:
        return max(len(noise.since_change(series)), len(window.steps))

    length = unchanged_for(window.seconds_ever(np.arange(len(window.own))))
    account = _find_causes(wide := window.latest(length, judge))
    # Uneven steps can hide from the pace that a rank has been repaired.
    shorter = min((unchanged_for(_seconds_of(each, window)) for each in account.findings), default=length)
    if shorter < length:
        account = _find_causes(wide := window.latest(shorter, judge))
    return wide, account


def _seconds_of(finding: SpeedFinding, window: Window) -> Floats:
    """The time of the finding's phase in each usual step, beyond that of the ranks that it does not name."""
    is_named = np.isin(window.table.ranks, finding.ranks or window.table.ranks)
    phase = PHASES.index(finding.phase or PHASES[FORWARD])
    named, others = (np.flatnonzero(each) for each in (is_named, ~is_named))
    seconds = window.seconds_ever(named, phases := slice(phase, phase + 1))
    return seconds - window.seconds_ever(others, phases) if len(others) else seconds


def _hides_a_loss(window: Window) -> bool:
    return bool(noise.costs_enough(window.unsampled_loss() / 2, window.usual_seconds))


def _may_have_missed_a_delay(window: Window, wide: Window) -> bool:
    """Whether the mean step shows a loss that too few measured steps can explain, in all or since it grew."""
    if len(wide.steps) < _STEPS_TO_CLEAR and _hides_a_loss(wide):
        return True
    return _hides_a_loss(window) and wide.unsampled_loss() < (1 - _SAME_COST) * window.unsampled_loss()


def _find_causes(window: Window) -> Account:
    account = Account(mean_step_seconds=window.step_seconds)
    waste.find_recompilation(window, account)
    for peers in window.table.peers:
        late_ranks.find_stragglers(window, peers, account)
    late_ranks.find_heavy_stage(window, account)
    account.doubted = imbalance.find_imbalance(window, account)
    if any(each.kind == "straggler" for each in account.findings):
        account.newly_late.clear()
    waste.find_waste(window, account)
    device_syncs.account_for_syncs(window, account)
    return account


def _bears_out(account: Account, finding: SpeedFinding, window: Window) -> bool:
    """Whether the account has this finding of the window, at a cost from which it differs only by chance."""
    cost, seconds = finding.seconds_per_step or 0, _seconds_of(finding, window)[-len(window.steps) :]
    # Where ranks take turns, their mean varies less than the step that each one delays.
    seconds = window.times.sum(-1).mean(0) if finding.rotating else seconds
    chance = max(_SAME_COST * cost, _ERRORS * float(noise.standard_error(seconds)))
    return any(
        (each.kind, each.ranks, each.cause) == (finding.kind, finding.ranks, finding.cause)
        and abs((each.seconds_per_step or 0) - cost) < chance
        for each in account.findings
    )
