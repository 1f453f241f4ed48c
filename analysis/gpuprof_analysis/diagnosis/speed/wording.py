"""How findings speak of phases, costs and the job's own code."""

from collections import Counter
from collections.abc import Iterable

from gpuprof_analysis.diagnosis.speed.ledger import Ledger, SpeedFinding
from gpuprof_protos.formats.ledger import COMPILE, Notes
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, GC, INPUT, OPTIMIZER, OTHER, PHASES, WAIT
from gpuprof_protos.text.frames import Location, innermost_own, parse_frame
from gpuprof_protos.text.ranks import name_ranks
from gpuprof_protos.text.units import format_seconds

PHASE_NAMES = {
    INPUT: "getting input",
    FORWARD: "the forward pass",
    BACKWARD: "the backward pass",
    WAIT: "waiting for other ranks",
    OPTIMIZER: "the optimizer",
    GC: "garbage collection",
    OTHER: "code outside the model",
    COMPILE: "compiling",
}
CAUSES = {
    INPUT: "input",
    FORWARD: "compute",
    BACKWARD: "compute",
    WAIT: "communication",
    OPTIMIZER: "compute",
    GC: "gc",
    OTHER: "unknown",
    COMPILE: "compute",
}
# Guesses, which go once the health of a GPU gives the answer.
CHECK_THE_MACHINE = "the sizes of its batches do not explain that, so check its GPU and its host"
WORK_OR_MACHINE = "its batches were not seen, so this may be more work or a slower machine"
FREEZE_THE_HEAP = "call gc.freeze() after set-up, or turn the collector off and collect now and then"


def new_finding(kind: str, ranks: Iterable[int], phase: int, summary: str, cost: float) -> SpeedFinding:
    finding = SpeedFinding(kind, sorted(map(int, ranks)), CAUSES[phase], summary, [], "", float(cost))
    finding.phase = PHASES[FORWARD if phase == COMPILE else phase]
    finding.reason = "recompilation" if phase == COMPILE else None
    return finding


def phase_name(phase: int, ledger: Ledger) -> str:
    if phase == FORWARD and not ledger.marks_forward:
        return "the forward pass or the code around it"
    return PHASE_NAMES[phase]


def percent(share: float) -> str:
    return f"{100 * share:.0f}%"


def a_step(cost: float, step_seconds: float) -> str:
    return f"{format_seconds(float(cost))} a step ({percent(cost / step_seconds)})"


def ranks_are(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"


def routed_too(ledger: Ledger) -> str:
    return ", with the tokens that all-to-alls bring," * ledger.notes.is_routed


def how_to_even_out(notes: Notes) -> str:
    way = "balancing the router" if notes.is_routed else "sorting or packing samples"
    return f"give the ranks batches of similar size in each step, as by {way}"


def hidden_by_crowding(delay: float) -> str:
    return f"ranks spend {format_seconds(delay)} a step waiting for a CPU, which hides differences"


def lines_seen(
    ledger: Ledger, phase: int, steps: Iterable[int] = (0,), *, exactly: bool = False
) -> Counter[Location | None]:
    """The seconds for which stack samples found the rank at each line, in these slow steps and this phase.

    Samples and phases draw the line around the model differently, so it counts both sides unless `exactly`.
    On a GPU the host's line says nothing of the kernels that are running. A collection has a line only if
    the job asked for it.
    """
    if phase == WAIT or (ledger.on_gpu and phase not in (INPUT, GC, OTHER)):
        return Counter()
    return lines_in(ledger.notes, {phase} if exactly else phases_sampled_as(phase), steps)


def phases_sampled_as(phase: int) -> set[int]:
    return {FORWARD, OTHER} if phase in (FORWARD, OTHER) else {phase}


def lines_in(notes: Notes, phases: set[int], steps: Iterable[int] = (0,)) -> Counter[Location | None]:
    wanted, seen = set(steps), Counter[Location | None]()
    for step, index, seen_in, seconds in notes.sightings:
        if step in wanted and seen_in in phases:
            frame = notes.locations[index] if 0 <= index < len(notes.locations) else ""
            seen[parse_frame(frame)] += seconds  # type: ignore[assignment]
    return seen


def share_seen(ledger: Ledger, phase: int) -> float:
    """The share of the rank's usual steps for which stack samples found it in the phase."""
    return lines_seen(ledger, phase, exactly=True).total() / (ledger.notes.sampled_seconds or 1)


def by_function(lines: Counter[Location | None]) -> list[tuple[Location, float]]:
    """Each function's busiest line with the function's whole time, costliest first."""
    busiest: dict[object, Location] = {}
    totals = Counter[object]()
    for line, seconds in lines.most_common():
        if line:
            key = line if line.function == "<module>" else (line.function, line.file)
            busiest.setdefault(key, line)
            totals[key] += seconds
    return [(busiest[key], seconds) for key, seconds in totals.most_common() if seconds > 0]


def point_at(finding: SpeedFinding, lines: Counter[Location | None], least_seconds: float) -> None:
    """Give the finding the costliest function, if that was seen for long enough to be the one at fault."""
    for location, seconds in by_function(lines)[:1]:
        if seconds >= least_seconds:
            finding.location = location


def add_recompilation(finding: SpeedFinding, ledgers: Iterable[Ledger]) -> None:
    """Say which function is compiled again, and why."""
    seen = [(each.notes.recompilation, each.rank, each.notes) for each in ledgers if each.notes.recompilation]
    if seen:
        latest, rank, notes = max(seen, key=lambda each: each[0].count)
        # One of torch's own modules has only a wrapper's name, so the line that calls it says more.
        function, calls = innermost_own([latest.location]), by_function(lines_in(notes, {COMPILE}))
        finding.location = finding.location or function or (calls[0][0] if calls else None)
        which = f", most recently {function.function}" if function else ""
        finding.evidence.append(f"rank {rank} has compiled again {latest.count} times{which}")
        unknown = "this torch does not keep the guard that failed; TORCH_LOGS=recompiles prints it"
        finding.evidence.append(f"the guard that failed: {latest.guard}" if latest.guard else unknown)
