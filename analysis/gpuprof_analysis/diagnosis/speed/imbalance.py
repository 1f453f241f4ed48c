"""Find ranks that take turns to be late, because their batches are uneven or in one phase."""

from collections.abc import Iterator

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import COLUMNS, Account, Flags, Floats, SpeedFinding
from gpuprof_analysis.diagnosis.speed.window import Window
from gpuprof_protos.formats.vitals import FORWARD, WAIT
from gpuprof_protos.text.ranks import name_ranks

# Equal batches lose no more than this, which is the error of the arithmetic.
_ROUNDING_SECONDS = 1e-5


def find_imbalance(window: Window, account: Account) -> SpeedFinding | None:
    """Add a finding, or return a doubtful one that a rise in step time would bear out."""
    ways = list(_ways_to_even_out(window))
    if not ways:
        return None
    gains = [float(window.noise.level(window.gain(better))) for _, better in ways]
    # Uneven work also shows as a late phase. Moving it gains at least half of what removing it would.
    if window.for_work.any():
        better = _with_equal_work(window)
        if window.noise.level(gain := window.gain(better)) >= max(gains) / 3:
            return _find_uneven_work(window, better, gain, account)
    return _find_turns(window, *ways[int(np.argmax(gains))], account)


def _find_uneven_work(window: Window, better: Floats, gain: Floats, account: Account) -> SpeedFinding | None:
    cost = min(float(window.noise.level(gain)), window.waiting(np.arange(len(better))))
    if not noise.costs_enough(cost, window.step_seconds):
        return None
    if _is_a_new_straggler(window, last := _come_last(window, better, cost), gain, account):
        return None
    # The loss differs so much from step to step that it takes all the steps since it began to know it well.
    if not (window.noise.one_look or account.findings):
        wide = window.widened()
        gain = noise.since_change(wide.gain(_with_equal_work(wide)))
        gain = gain[int((np.abs(gain) > _ROUNDING_SECONDS).argmax()) :]
        # Ranks that can run a step ahead of each other lose less, and never more than they wait on average.
        cost = min(float(gain.mean()), float(wide.times[:, -len(gain) :, WAIT].mean()))
        if not noise.costs_enough(cost, window.step_seconds):
            return None
    finding = _name(window, last, FORWARD, cost, "the ranks' batches are uneven")
    ratio = float(np.median(window.work.max(0) / np.maximum(window.work.mean(0), 1)))
    finding.reason = "more_work"
    routed = wording.routed_too(window.ledger(0))
    finding.evidence = [
        f"a step's largest batch{routed} is {ratio:.2g} times the mean, and time follows size",
        wording.how_to_even_out(window.ledger(0).notes),
    ]
    is_brief = len(gain) < noise.FEWEST_STEPS and not window.noise.one_look
    if is_brief or not window.noise.is_real(gain, window.step_seconds):
        account.has_unpriced_work = True
        return finding
    account.findings.append(finding)
    window.own = better
    return None


def _find_turns(window: Window, phase: int, better: Floats, account: Account) -> SpeedFinding | None:
    gain = window.gain(better)
    level, waiting = float(window.noise.level(gain)), window.waiting(np.arange(len(better)))
    cost = min(level, waiting * (1 if window.noise.one_look else 2))
    # Ordinary jitter makes the slowest of several ranks late too, by about this much.
    jitter = noise.LEAST_SHARE * window.usual_seconds + 2 * window.doubt
    if not window.noise.is_real(gain, window.step_seconds, chances=COLUMNS, allowance=jitter + level - cost):
        return None
    slow = f"slow in {wording.phase_name(phase, window.table.ledgers[0])}"
    ranks = window.table.ranks[last := _come_last(window, better, cost)].tolist()
    if _is_a_new_straggler(window, last, gain, account):
        return None
    what = f"{wording.ranks_are(ranks)} often {slow}" if len(ranks) == 1 else f"ranks take turns to be {slow}"
    finding = _name(window, last, phase, cost, what)
    finding.evidence = [f"{name_ranks(ranks)} came last in the last {len(window.steps)} measured steps"]
    # The rank that is last in a step lacked a CPU for a few times as long as the average one.
    if 3 * (delay := float(np.median(window.delays))) > cost:
        account.remarks.append(wording.hidden_by_crowding(delay))
        return finding
    account.findings.append(finding)
    window.own = better
    return None


def _is_a_new_straggler(window: Window, last: Flags, gain: Floats, account: Account) -> bool:
    """Whether one rank has just become late in every step. Until that fills the window, it looks uneven."""
    if window.noise.one_look or last.sum() != 1 or not noise.is_new(gain):
        return False
    account.newly_late.update(window.table.ranks[last].tolist())
    return True


def _name(window: Window, last: Flags, phase: int, cost: float, what: str) -> SpeedFinding:
    ranks = window.table.ranks
    summary = f"{what}, which costs {wording.a_step(cost, window.step_seconds)}"
    finding = wording.new_finding("straggler", ranks[last], phase, summary, cost)
    finding.rotating, finding.healthy_peer = bool(last.sum() > 1), next(iter(ranks[~last].tolist()), None)
    return finding


def _come_last(window: Window, better: Floats, cost: float) -> Flags:
    """The ranks that are the last in some step, by enough to matter."""
    latest = (window.own - better).sum(-1).argmax(0)
    return np.isin(np.arange(len(better)), latest[window.gain(better) > cost / 2])


def _with_equal_work(window: Window) -> Floats:
    better = window.own.copy()
    for peers in window.table.peers:
        better[peers, :, FORWARD] -= window.for_work[peers] - window.for_work[peers].mean(0)
    return better


def _ways_to_even_out(window: Window) -> Iterator[tuple[int, Floats]]:
    """For each phase, the own times with no rank behind its peers in it."""
    groups = [peers for peers in window.table.peers if len(peers) > 1]
    for phase in np.flatnonzero(window.table.visible).tolist() if groups else ():
        better = window.own.copy()
        for peers in groups:
            times = window.own[peers, :, phase]
            better[peers, :, phase] = np.minimum(times, np.sort(times, 0)[(len(peers) - 1) // 2])
        yield phase, better
