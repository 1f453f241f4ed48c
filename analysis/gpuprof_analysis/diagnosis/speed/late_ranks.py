"""Find the ranks that the others wait for, and tell more work from a slower machine.

Waits are left out of a rank's own time, through however many groups and peers they pass. So the rank that
waits for nobody is the one whose own time is longest.
"""

from collections import Counter

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import Account, Floats, Ints, SpeedFinding
from gpuprof_analysis.diagnosis.speed.rises import FEWEST_SPANS
from gpuprof_analysis.diagnosis.speed.window import Window
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, GC, OPTIMIZER, OTHER, PHASES, WAIT
from gpuprof_protos.grouping import group_by
from gpuprof_protos.text.frames import Location
from gpuprof_protos.text.ranks import name_ranks
from gpuprof_protos.text.units import format_seconds

_COMPUTE = [FORWARD, BACKWARD, OPTIMIZER]
# A past in which the rank waited for more than this share of its cost had some other trouble.
_MOST_HIDDEN_WAITING = 1 / 3
# Twice in one function can be chance.
_FEWEST_SAMPLES = 2.5


def find_stragglers(window: Window, peers: Ints, account: Account) -> None:
    """Add findings for the peers that are steadily slower than the rest."""
    if len(peers) < 2:
        return
    own, for_work = window.own[peers], window.for_work[peers]
    excess, chances = _excess(own.sum(-1) - for_work), len(window.own)
    # Where ranks compete for cores, the scheduler alone favours some over others.
    crowding = float(np.median(window.delays[peers])) / 2 + window.doubt
    is_slower = window.noise.is_real(excess, window.step_seconds, chances=chances, allowance=crowding)
    is_heavier = window.noise.is_real(_excess(for_work), window.step_seconds, chances=chances)
    if (is_late := is_slower | is_heavier).all():
        return
    if not is_late.any():
        if (begun := peers[noise.has_begun(excess - crowding, window.step_seconds)]).size:
            account.newly_late.update(window.table.ranks[begun].tolist())
        elif window.noise.is_real(excess, window.step_seconds, chances=chances, allowance=window.doubt).any():
            account.unseen.append(wording.hidden_by_crowding(float(np.median(window.delays[peers]))))
        return
    better = window.own.copy()
    better[peers[is_late]] = own[~is_late].mean(0)
    only_slower = is_slower & ~is_heavier
    better[peers[only_slower], :, FORWARD] += for_work[only_slower] - for_work[~is_late].mean(0)
    others = peers[~is_late]
    rows, cost = _worst_of(window, peers[is_late], better)
    if noise.costs_enough(cost := min(cost, window.waiting(np.setdiff1d(peers, rows))), window.step_seconds):
        cost = _less_usual_waiting(window, rows[0], others, cost)
        extra, heavier = (window.own - better).mean(1), set(peers[is_heavier].tolist())
        causes = group_by(rows.tolist(), lambda row: (row in heavier, _main_phase(extra[row])))
        costs = _cost_of_each(window, list(causes.values()), better, cost)
        for ((has_more_work, phase), alike), theirs in zip(causes.items(), costs, strict=True):
            _Straggler(window, np.array(alike), others, phase, theirs).add_to(
                account, has_more_work=has_more_work
            )
        if (next_up := np.setdiff1d(peers[is_late], rows)).size:
            late = wording.ranks_are(window.table.ranks[next_up].tolist())
            account.remarks.append(f"{late} slower than the rest too, and would hold the job up next")
    window.own = better
    window.for_work[peers[is_heavier]] = for_work[~is_late].mean(0)


def _worst_of(window: Window, late: Ints, better: Floats) -> tuple[Ints, float]:
    """The fewest of the late ranks whose repair would gain enough, and that gain.

    A rank that is late by less than another holds nobody up yet.
    """
    means = window.own.sum(-1).mean(1)
    lateness = means[late] - np.sort(means)[(len(means) - 1) // 2]
    for share in (0.75, 0.5, -np.inf):
        rows = late[lateness >= share * max(float(lateness.max()), 1e-9)]
        if noise.costs_enough(gain := _gain_of_repairing(window, rows, better), window.step_seconds):
            break
    return rows, gain


def _cost_of_each(window: Window, groups: list[list[int]], better: Floats, together: float) -> list[float]:
    if len(groups) == 1:
        return [together]
    alone = [min(_gain_of_repairing(window, np.array(rows), better), together) for rows in groups]
    # Ranks that are late in the same steps gain little until all are repaired.
    return alone if noise.costs_enough(min(alone), window.step_seconds) else [together] * len(groups)


def _gain_of_repairing(window: Window, rows: Ints, better: Floats) -> float:
    repaired = window.own.copy()
    repaired[rows] = better[rows]
    return float(window.noise.level(window.gain(repaired)))


def _less_usual_waiting(window: Window, late: int, others: Ints, cost: float) -> float:
    """The cost, less the waiting that would come back with the repair, if the rank's past shows that.

    Ranks that are level wait for each other's jitter and messages. A late rank finds all that done.
    """
    if window.table.hides_waits:
        return cost
    times = window.times[others].mean(0)
    own, waiting = map(float, window.noise.level(np.stack([times.sum(-1) - times[:, WAIT], times[:, WAIT]])))
    as_fast = [
        span.phases[WAIT]
        for span in window.ledger(late).history()
        if span.sampled_steps and abs(sum(span.phases) - span.phases[WAIT] - own) < cost / 4
    ]
    if len(as_fast) < FEWEST_SPANS:
        return cost
    gain = waiting - float(np.median(as_fast))
    return gain if 0 < cost - gain < _MOST_HIDDEN_WAITING * cost else cost


def _excess(times: Floats) -> Floats:
    """Each rank's time beyond that of the faster half, step by step."""
    faster_half = np.argsort(times.mean(1))[: (len(times) + 1) // 2]
    return np.asarray(times - times[faster_half].mean(0))


def _main_phase(extra: Floats) -> int:
    """The phase that grew most, where the three that compute count together against the others."""
    grown = extra.copy()
    grown[_COMPUTE[int(extra[_COMPUTE].argmax())]] = extra[_COMPUTE].sum()
    return int(grown.argmax())


class _Straggler:
    def __init__(self, window: Window, rows: Ints, others: Ints, phase: int, cost: float) -> None:
        self._window, self._rows, self._others, self._phase, self._cost = window, rows, others, phase, cost
        self._ranks = window.table.ranks[rows].tolist()

    def add_to(self, account: Account, *, has_more_work: bool) -> None:
        window, phase, ledger = self._window, self._phase, self._window.ledger(self._rows[0])
        theirs, usual = self._compare(window.delays)
        lacks_cpu = theirs - usual > self._cost / 2 and not self._has_a_task_of_its_own(theirs - usual)
        if lacks_cpu and usual > theirs / 4:
            account.unseen.append(wording.hidden_by_crowding(usual))
            return
        host_gc = self._compare(np.array([each.host_gc for each in window.table.ledgers]))
        # On a GPU, a collection in every step looks like slow kernels in the phase that it falls in.
        if ledger.on_gpu and host_gc[0] - host_gc[1] > self._cost / 2:
            phase = GC
        name, cost = wording.phase_name(phase, ledger), wording.a_step(self._cost, window.step_seconds)
        how = "short of CPUs" if lacks_cpu else f"slow in {name}"
        summary = f"{wording.ranks_are(self._ranks)} {how}, which costs {cost}"
        finding = wording.new_finding("straggler", self._ranks, phase, summary, self._cost)
        finding.healthy_peer = int(window.table.ranks[self._others[0]])
        times = window.times.mean(1)
        finding.evidence = [
            self._line(name, host_gc if phase != self._phase else self._compare(times[:, phase]))
        ]
        for other in _COMPUTE if phase in _COMPUTE else ():
            seconds = self._compare(times[:, other])
            if other != phase and seconds[0] - seconds[1] > self._cost / 4:
                finding.evidence.append(self._line(wording.phase_name(other, ledger), seconds))
        if not window.table.hides_waits:
            finding.evidence.append(self._line(wording.PHASE_NAMES[WAIT], self._compare(times[:, WAIT])))
        if lacks_cpu:
            finding.cause = "cpu"
            finding.evidence.insert(0, self._line("waiting for a CPU", (theirs, usual)))
        elif phase in _COMPUTE:
            self._say_why(finding, has_more_work=has_more_work)
        if not (lacks_cpu or finding.location or has_more_work):
            self._point_at_code(finding, phase)
        account.findings.append(finding)

    def _has_a_task_of_its_own(self, extra_delay: float) -> bool:
        """A lack of CPUs stretches the work that a rank has. It does not give it work that its peers lack."""
        theirs, usual = self._compare(self._window.times[..., self._phase].mean(1))
        with_a_cpu = theirs - extra_delay
        is_large = noise.costs_enough(with_a_cpu - usual, self._window.step_seconds)
        return bool(self._phase not in _COMPUTE and with_a_cpu > 2 * usual and is_large)

    def _say_why(self, finding: SpeedFinding, *, has_more_work: bool) -> None:
        window = self._window
        theirs, usual = self._compare(window.work.mean(1))
        # Without a mark for the forward pass, time in the job's own code lands in that phase too.
        if not window.ledger(self._rows[0]).marks_forward and self._phase == FORWARD and not has_more_work:
            self._point_at_code(finding, OTHER, exactly=True)
        if finding.location:
            finding.cause, finding.phase = "unknown", PHASES[OTHER]
            return
        if has_more_work:
            finding.reason = "more_work"
            gain = format_seconds(self._cost * len(self._others) / (len(self._others) + len(self._rows)))
            routed = wording.routed_too(window.ledger(self._rows[0]))
            larger = f"its batches{routed} are {theirs / usual:.2g} times as large"
            finding.evidence.append(f"{larger}; evening them out would gain {gain}")
        elif theirs and usual:
            finding.reason = "slower_machine"
            finding.evidence.append(wording.CHECK_THE_MACHINE)
        else:
            finding.evidence.append(wording.WORK_OR_MACHINE)

    def _point_at_code(self, finding: SpeedFinding, phase: int, *, exactly: bool = False) -> None:
        def shares(row: int) -> Counter[Location | None]:
            ledger = self._window.ledger(row)
            lines = wording.lines_seen(ledger, phase, exactly=exactly)
            return Counter(
                {line: seconds / (ledger.notes.sampled_seconds or 1) for line, seconds in lines.items()}
            )

        theirs, usual = shares(self._rows[0]), shares(self._others[0])
        least = self._cost / self._window.usual_seconds / 4
        # Samples reach back to before a new fault. That dilutes its share of all, but not of a phase that was
        # nearly empty then.
        if self._cost > self._compare(self._window.times[..., phase].mean(1))[0] / 2 > 0:
            few = _FEWEST_SAMPLES / max(self._window.ledger(self._rows[0]).notes.samples, 1)
            least = min(least, max(few, sum(theirs.values()) / 2))
        wording.point_at(finding, theirs - usual, least)

    def _compare(self, by_rank: Floats) -> tuple[float, float]:
        return float(np.median(by_rank[self._rows])), float(np.median(by_rank[self._others]))

    def _line(self, what: str, seconds: tuple[float, float]) -> str:
        theirs, usual = map(format_seconds, seconds)
        return f"{what}: {theirs} on {name_ranks(self._ranks)}, {usual} on the others"


def find_heavy_stage(window: Window, account: Account) -> None:
    """Add a finding for a pipeline's stage that takes longer than the others on all of its replicas."""
    if (pipeline := window.table.pipeline) is None or window.table.hides_waits:
        return
    members, microbatches = pipeline.members, pipeline.microbatches
    stages = window.own[members].mean(1)
    totals = stages.sum(-1).mean(-1)
    heavy = int(totals.argmax())
    better = window.own.copy()
    # Layers can be moved between stages, but not the loading of input.
    better[members[..., None, None], np.arange(len(window.steps))[:, None], _COMPUTE] = stages[
        ..., _COMPUTE
    ].mean(0)
    gain, bubble = window.gain(better), wording.percent(pipeline.bubble_share)
    # Balancing gains only a part of a stage's excess, so only that part of the doubt about it counts.
    excess = float(totals[heavy] - np.delete(totals, heavy).mean())
    doubt = window.doubt * float(gain.mean()) / max(excess, float(gain.mean()), 1e-9)
    is_worth_it = window.noise.is_real(gain, window.step_seconds, allowance=doubt)
    cost, ranks = float(window.noise.level(gain)), window.table.ranks[members[heavy]].tolist()
    balancing = f"balancing the stages would gain {wording.a_step(cost, window.step_seconds)}"
    if slower := _find_slower_twin(window, members, heavy, account):
        if is_worth_it and slower.cause == "compute":
            slower.evidence.append(f"if it cannot be made as fast as the others, {balancing}")
        return
    if account.newly_late.intersection(ranks):
        return  # Beside its twins it may soon turn out to be a slower machine.
    idle = f"the schedule itself leaves {bubble} of a step idle, with {microbatches} microbatches"
    if not is_worth_it:
        account.remarks.append(f"these ranks are a pipeline of {len(members)} stages; {idle}")
        return
    summary = f"stage {heavy} of the pipeline ({name_ranks(ranks)}) is its bottleneck; {balancing}"
    extra = (stages[heavy] - np.delete(stages, heavy, 0).mean(0)).mean(0)
    finding = wording.new_finding("straggler", ranks, _COMPUTE[int(extra[_COMPUTE].argmax())], summary, cost)
    finding.reason, finding.healthy_peer = (
        "pipeline_stage",
        int(window.table.ranks[members[totals.argmin(), 0]]),
    )
    each = ", ".join(format_seconds(float(seconds) / microbatches) for seconds in totals[:16])
    finding.evidence = [f"a microbatch takes the stages {each}", f"apart from that, {idle}"]
    account.findings.append(finding)
    window.own = better


def _find_slower_twin(window: Window, members: Ints, heavy: int, account: Account) -> SpeedFinding | None:
    """Judge a stage without replicas beside the stages that have the same parameters, its only peers."""
    models, found = [window.ledger(row).model for row in members[:, 0]], len(account.findings)
    twins = [stage for stage, model in enumerate(models) if model == models[heavy] and stage != heavy]
    if members.shape[1] == 1:
        find_stragglers(window, members[[heavy, *twins], 0], account)
    return next(iter(account.findings[found:]), None)
