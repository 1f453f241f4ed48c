"""From the ledgers of one job to its findings, each with what removing its cause would gain."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuprof_analysis.diagnosis.speed import borderline, rises, slow_steps, slowdown, spikes, steady
from gpuprof_analysis.diagnosis.speed.ledger import Account, Ledger, SpeedFinding
from gpuprof_analysis.diagnosis.speed.losses import Loss
from gpuprof_analysis.diagnosis.speed.noise import FEWEST_STEPS, Noise, costs_enough
from gpuprof_analysis.diagnosis.speed.pipelines import Pipeline, find_pipeline
from gpuprof_analysis.diagnosis.speed.spells import TIMES_FOR_A_RATE
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_analysis.diagnosis.speed.window import WINDOW_SECONDS, WINDOW_STEPS, Window
from gpuprof_analysis.diagnosis.speed.wording import a_step, ranks_are
from gpuprof_protos.formats.vitals import WAIT
from gpuprof_protos.grouping import flat, group_by
from gpuprof_protos.text.ranks import name_ranks

# On a shared machine a lack of CPUs comes and goes, so it is a finding only once it has lasted.
_PASSING_SECONDS = 60.0


def account_for(ledgers: Sequence[Ledger], *, coupled: bool, one_look: bool = False) -> Account:
    """Explain a job's time: the latest steps of a live one, or with `one_look` a whole recording.

    If the ranks are not `coupled`, each is a job of its own.
    """
    account = Account()
    pipeline = find_pipeline(ledgers) if coupled else None
    if pipeline or not coupled:
        groups = [list(ledgers)] if pipeline else [[ledger] for ledger in ledgers]
    else:
        groups = list(
            group_by(ledgers, lambda ledger: (ledger.model, ledger.notes.upstream is None)).values()
        )
        if (
            len(ledgers) > 1
            and ledgers[0].has_phases
            and (alone := [group[0].rank for group in groups if len(group) == 1])
        ):
            account.unseen.append(
                f"no other rank does the same work as {name_ranks(alone)}, so it cannot be compared"
            )
    for group in sorted(groups, key=len):
        part = _account_for_group(group, pipeline, Noise(one_look))
        if not coupled:
            _compare_with_past(group, part, f"rank {group[0].rank}" if len(ledgers) > 1 else "the job")
        for finding in part.findings if len(groups) > 1 else ():
            if not finding.ranks:
                finding.ranks, finding.healthy_peer = [ledger.rank for ledger in group], None
                finding.summary = finding.summary.removesuffix(" on every rank")
                finding.summary += f" on {name_ranks(finding.ranks)}" * (finding.kind != "slowdown")
        _merge(part, account)
    if coupled:
        _compare_with_past(ledgers, account, "the job")
    account.findings.sort(key=lambda finding: -(finding.seconds_per_step or 0))
    account.unseen[:0] = _awaited(account)
    return account


def _awaited(account: Account) -> Iterator[str]:
    if account.newly_late:
        late = ranks_are(sorted(account.newly_late))
        yield f"{late} late on the last few steps, too few to judge; try again shortly"
    if account.has_unpriced_work:
        yield "the ranks' batches differ in size, but too few steps show what that costs"


def _merge(part: Account, account: Account) -> None:
    account.findings += part.findings
    account.unseen += [each for each in part.unseen if each not in account.unseen]
    account.remarks += [each for each in part.remarks if each not in account.remarks]
    account.pause_shares |= part.pause_shares
    account.slow_seconds |= part.slow_seconds
    account.newly_late |= part.newly_late
    account.has_unpriced_work |= part.has_unpriced_work
    account.doubted, account.suspected = part.doubted or account.doubted, part.suspected or account.suspected
    account.needs_capture |= part.needs_capture
    account.is_in_spell |= part.is_in_spell
    account.mean_step_seconds = part.mean_step_seconds or account.mean_step_seconds


def _account_for_group(ledgers: Sequence[Ledger], pipeline: Pipeline | None, noise: Noise) -> Account:
    """Explain the time of ranks that wait for each other."""
    if not all(ledger.has_phases for ledger in ledgers):
        return Account()
    if not any(len(ledger.steps) for ledger in ledgers):
        return Account(unseen=["too few steps have been measured to judge its speed; try again shortly"])
    table = Table(ledgers, pipeline)
    slow = slow_steps.find_slow_steps(table, one_look=noise.one_look)
    losses, is_slow = slow.losses, slow.is_slow
    usual = np.flatnonzero(table.shared & ~is_slow)
    if len(usual) < (fewest_steps := 1 if noise.one_look else FEWEST_STEPS):
        counts = f"{len(usual)} of the {fewest_steps} measured steps"
        return Account(unseen=[f"there are only {counts} needed to judge its speed; try again shortly"])
    steps_in_window = WINDOW_SECONDS / max(
        float(np.median(table.times[:, usual[-WINDOW_STEPS:]].sum(-1))), 1e-9
    )
    in_time = int((table.steps[usual] > table.steps[usual[-1]] - steps_in_window).sum())
    if noise.one_look:
        steps_in_window = in_time = len(table.steps)
    costs = [(each, spikes.cost_per_step(each, table, steps_in_window)) for each in spikes.by_cause(losses)]
    latest = usual[-max(in_time, WINDOW_STEPS) :]
    window = Window(table, is_slow, latest, sum(cost for _, cost in costs), noise)
    window, account = steady.account_for(window)
    for each, cost in costs:
        _add_slow_steps(each, cost, window, account)
    if not (account.findings or account.unseen or noise.one_look):
        _note_unexplained_spells(slow, steps_in_window, window, account)
    if not (account.findings or account.unseen or noise.one_look):
        _note_mixed_slow_steps(losses, steps_in_window, window, account)
    lost = table.times[0, is_slow].sum(-1) - table.usual_wall[0]
    account.slow_seconds = dict(zip(table.steps[is_slow].tolist(), lost.tolist(), strict=True))
    named = set(flat(each.slow_steps for each in account.findings))
    if any(loss.steps > 1 and loss.step in named for loss in losses):
        since = table.steps[-1] - max(WINDOW_STEPS, steps_in_window)
        account.is_in_spell = any(spell.last_step >= since for spell in slow.spells)
    return account


def _add_slow_steps(losses: list[Loss], cost: float, window: Window, account: Account) -> None:
    first, share = losses[0], a_step(cost, window.step_seconds)
    if first.pause and cost:
        account.pause_shares[first.pause.name.lower()] = cost / window.step_seconds
    if first.pause or not cost:
        return
    if not first.is_model_work:
        cost = borderline.whole_cost(losses, cost, window, account.findings)
    if not costs_enough(cost - spikes.doubt_of(losses, window.doubt), window.step_seconds):
        return
    if first.is_model_work:
        account.remarks.append(f"some steps run the model for longer on every rank, which adds {share}")
        return
    spike = spikes.explain(losses, cost, window.table, window.step_seconds)
    if spike.ranks and account.newly_late:
        return  # These steps may only be the first sign of a steady fault.
    # The ranks watch more closely once they have seen slow steps, so the cause of the next may show.
    is_new = (window.table.steps[-1] - first.step) * window.step_seconds < WINDOW_SECONDS
    if len(losses) < TIMES_FOR_A_RATE and not window.noise.one_look:
        if len(losses) > 1:
            account.unseen.append(f"two {spike.summary}; a third would show that they recur")
    elif is_new and not spikes.has_known_cause(losses):
        account.unseen.append(f"{spike.summary}; more of them should show why, so try again shortly")
    else:
        account.findings.append(spike)


def _note_unexplained_spells(
    slow: slow_steps.SlowSteps, least_steps: float, window: Window, account: Account
) -> None:
    if not slow.spells or any(loss.steps > 1 for loss in slow.losses):
        return
    losses = [Loss(spell.first_step, spell.seconds, WAIT) for spell in slow.spells]
    cost, last = spikes.cost_per_step(losses, window.table, least_steps), slow.spells[-1]
    # As with hiccups, a shortage of CPUs takes twice what a finding does.
    if costs_enough(cost / (1 + slow.lacked_cpus), window.step_seconds):
        why = "ranks wait for a CPU in them" if slow.lacked_cpus else "try again soon after the next one"
        account.unseen.append(
            f"spells of slower steps cost {a_step(cost, window.step_seconds)}, "
            f"most recently steps {last.first_step} to {last.last_step}; {why}"
        )


def _note_mixed_slow_steps(losses: list[Loss], least_steps: float, window: Window, account: Account) -> None:
    wasted = [loss for loss in losses if not (loss.pause or loss.is_model_work)]
    if len(wasted) <= TIMES_FOR_A_RATE:
        return
    cost = spikes.cost_per_step(wasted, window.table, least_steps)
    # Hiccups of all kinds add up on a busy machine, so this takes twice what a finding does.
    if costs_enough(cost / 2, window.step_seconds):
        share = a_step(cost, window.step_seconds)
        account.unseen.append(f"slow steps cost {share}, but no one cause was seen in enough of them")


def _compare_with_past(ledgers: Sequence[Ledger], account: Account, subject: str) -> None:
    """Date the findings that came with a rise in step time, or add one for a rise that none explains."""
    has_slow_steps = any(each.kind == "spike" for each in account.findings)
    if account.is_in_spell or not (
        rise := rises.rise_of(ledgers[0], account.slow_seconds, has_slow_steps=has_slow_steps)
    ):
        return
    causes = [each for each in account.findings if _came_with(each, rise, ledgers)]
    doubted, wasted = account.doubted, [each.phase for each in account.findings if each.kind == "bottleneck"]
    if (counted := sum(each.seconds_per_step or 0 for each in causes)) > rise.cost / 3:
        # A new finding is often priced too low, and what it leaves is then no second cause.
        has_settled = rise.fills_window and rise.lasted_seconds > _PASSING_SECONDS
        # After any other finding, all ranks' phases still hold some of its cost.
        is_apart = all(each.kind == "straggler" and not each.rotating for each in causes)
        if (
            has_settled
            and is_apart
            and (rest := slowdown.explain_rest(rise, counted, ledgers, subject, wasted))
        ):
            account.findings.append(rest)
        else:
            _date(max(causes, key=lambda each: each.seconds_per_step or 0), rise)
        return
    finding = slowdown.explain(rise, ledgers, subject, wasted) if rise.fills_window else None
    if not (rise.fills_window or ledgers[0].marks_forward):
        # Only stack samples price the job's own Python there, and many are from before the rise.
        account.findings = [each for each in account.findings if each.cause != "host"]
    if finding and doubted and (doubted.seconds_per_step or 0) > rise.cost / 2 and finding.cause != "cpu":
        finding = (
            _date(doubted, rise)
            if finding.phase in (doubted.phase, "wait") and not finding.ranks
            else finding
        )
    # Comparing a rank with its peers says more than its past does, so that is waited for.
    is_pending = finding and finding.ranks and account.newly_late
    may_pass = (is_pending or (finding and finding.cause == "cpu")) and rise.lasted_seconds < _PASSING_SECONDS
    if finding is None or may_pass or (rise.may_be_luck and finding is not doubted):
        account.unseen.append(f"{rise}; it is too soon to say why, so try again within a minute")
        return
    for same in [
        each for each in account.findings if each.kind == "bottleneck" and each.phase == finding.phase
    ]:
        finding.location = same.location or finding.location
        finding.evidence, finding.advice = finding.evidence + same.evidence, same.advice
        account.findings.remove(same)
    account.findings.append(finding)
    if finding is doubted:
        account.has_unpriced_work = False


def _came_with(finding: SpeedFinding, rise: rises.Rise, ledgers: Sequence[Ledger]) -> bool:
    """Whether the finding can be the rise's cause. A rank that was just as slow before it cannot."""
    if finding.kind == "spike":  # Only frequent slow steps can move the typical one.
        since = [step for step in finding.slow_steps[-WINDOW_STEPS:] if step >= rise.first_step]
        return len(since) > 1 and bool(np.median(np.diff(since)) <= slow_steps.FREQUENT_GAP)
    if finding.kind != "straggler" or finding.rotating:
        return finding.kind == "straggler" or finding.reason == "recompilation"
    grown = slowdown.growth_beyond_peers(rise, finding.ranks, ledgers)
    return grown is None or grown > rise.cost / 3


def _date(finding: SpeedFinding, rise: rises.Rise) -> SpeedFinding:
    finding.since_step = rise.first_step
    finding.evidence.append(str(rise))
    return finding
