"""How often `diagnose` is right about faults planted in many families of job, and quiet about healthy ones.

A run is right only if nothing is found before its fault, and the first answer names it and nothing else.
SEED chooses the runs, FAMILIES is a list like "ddp;mesh", and RECORD is a folder for what ranks published.
TURNS=all measures every cost by taking turns, and not only those that seem to be off.
"""

import contextlib
import json
import os
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.driven_job import JOBS
from benchmarks.figure import Figure
from gpuprof_client import Client, NotFoundError
from gpuprof_daemon.diagnosis.result import LiveFinding
from gpuprof_daemon.ranks.vitals_reader import read_vitals
from gpuprof_protos.grouping import group_by
from gpuprof_protos.v1.node_pb2 import RanksRequest
from tests.simulated_gpu.devices import SimulatedGpus
from tests.support.machine import Machine

SEED = int(os.environ.get("SEED", "7"))
HEALTHY_RUNS, RANKS_AT_ONCE, BUSY_LOAD = 40, 20, 4
# By the end of the quiet, an agent has dropped to the pace at which it publishes a steady job.
QUIET_SECONDS, WATCHED_SECONDS, START_SECONDS = 20.0, 30.0, 90.0
# By then a steady fault fills the window, and the stack samples.
SETTLED_SECONDS = 22.0
# As in the job.
SPIKE_PERIOD, ROLLOUT_PERIOD, STEPS_A_TURN = 20, 8, 8
TURNS_SECONDS, MOST_COST_ERROR = 45.0, 0.15
ON_ONE_RANK = ["machine", "input", "gc", "spike", "hang"]
ON_ALL = ["all_input", "all_python"]
EVERY_FAULT = [*ON_ONE_RANK, *ON_ALL, "more_work", "uneven"]
ON_GPU = ", simulated GPU"
# Each family's ranks, the seconds of its step, the share of its work that is real, and its faults.
FAMILIES = {
    "ddp": (4, 0.1, 0.0, EVERY_FAULT),
    "ddp, real compute": (2, 0.1, 0.15, EVERY_FAULT),
    "ddp, short steps": (2, 0.03, 0.0, EVERY_FAULT),
    "accumulation": (3, 0.2, 0.0, EVERY_FAULT),
    "fsdp2": (3, 0.25, 0.0, EVERY_FAULT),
    "tensor": (2, 0.25, 0.0, ON_ONE_RANK + ON_ALL),
    "mesh": (4, 0.4, 0.0, ON_ONE_RANK + ON_ALL),
    "pipeline": (4, 0.4, 0.0, ["stage", "stage", "machine", "hang", "spike"]),
    "ring": (3, 0.1, 0.0, EVERY_FAULT),
    "rollouts": (2, 0.1, 0.0, ["machine", "input", "gc", "hang", "more_work", "uneven", *ON_ALL]),
    "trainer": (2, 0.2, 0.0, EVERY_FAULT),
    "lightning": (2, 0.15, 0.0, EVERY_FAULT),
    "alone": (1, 0.1, 0.15, ["machine", "gc", "spike", *ON_ALL]),
    "server": (1, 0.1, 0.0, ["machine", "gc", *ON_ALL]),
    f"ddp{ON_GPU}": (3, 0.2, 0.0, EVERY_FAULT),
    # Without DDP, a GPU's ledger cannot price the job's own Python, and says so.
    f"fsdp2{ON_GPU}": (3, 0.25, 0.0, [*ON_ONE_RANK, "all_input", "more_work"]),
    f"accumulation{ON_GPU}": (2, 0.25, 0.0, [*ON_ONE_RANK, "all_input"]),
}
USUAL_FAMILIES = list(FAMILIES)
# These run only if FAMILIES names them. They check the engine on jobs that it was not built with.
FAMILIES |= {
    "zero": (3, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "experts": (2, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "adversarial": (2, 0.2, 0.0, [*ON_ONE_RANK, "all_input"]),
    "joined": (2, 0.1, 0.0, [*ON_ONE_RANK, "all_input"]),
    "hybrid": (4, 0.3, 0.0, [*ON_ONE_RANK, "all_input"]),
    "contrastive": (3, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "distillation": (2, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "by_hand": (2, 0.1, 0.0, [*ON_ONE_RANK, "all_input"]),
    "adapters": (2, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "server_and_workers": (3, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "compressed": (2, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "local_sgd": (2, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "sharded_accumulation": (2, 0.3, 0.0, [*ON_ONE_RANK, "all_input"]),
    "gpipe": (3, 0.4, 0.0, ["stage", "stage", "machine", "hang", "spike"]),
    "gossip": (4, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "ring_attention": (3, 0.2, 0.0, [*ON_ONE_RANK, "all_input"]),
    "delayed_reduction": (2, 0.15, 0.0, [*ON_ONE_RANK, "all_input"]),
    "two_levels": (4, 0.15, 0.0, [*ON_ONE_RANK, "all_input", "uneven"]),
    "sharpness_aware": (2, 0.3, 0.0, [*ON_ONE_RANK, "all_input", "uneven"]),
    "two_towers": (3, 0.2, 0.0, [*ON_ONE_RANK, "all_input", "more_work"]),
    "federated": (3, 0.12, 0.0, [*ON_ONE_RANK, "all_input", "uneven"]),
    "gradient_penalty": (2, 0.2, 0.0, [*ON_ONE_RANK, "all_input", "more_work"]),
    "momentum_encoder": (3, 0.08, 0.0, [*ON_ONE_RANK, "all_input", "uneven"]),
    "prefetched": (2, 0.04, 0.0, [*ON_ONE_RANK, "all_input", "more_work"]),
    "sharded_preferences": (3, 0.25, 0.0, [*ON_ONE_RANK, "all_input", "uneven"]),
    "split_vocabulary": (4, 0.06, 0.0, [*ON_ONE_RANK, "all_input", "more_work"]),
    "shared_optimizer": (3, 0.2, 0.0, [*ON_ONE_RANK, "all_input", "uneven"]),
    "recommender": (4, 0.08, 0.0, [*ON_ONE_RANK, "all_input", "more_work"]),
    "truncated_sequences": (2, 0.15, 0.0, [*ON_ONE_RANK, "all_input", "all_python"]),
    "private": (3, 0.2, 0.0, [*ON_ONE_RANK, "all_input", "more_work"]),
    "latent_diffusion": (2, 0.05, 0.0, [*ON_ONE_RANK, "all_input", "uneven"]),
    "two_tasks": (4, 0.12, 0.0, [*ON_ONE_RANK, "all_input", "all_python"]),
    "augmented": (3, 0.15, 0.0, [*ON_ONE_RANK, "uneven", "more_work"]),
    "pseudo_labels": (2, 0.2, 0.0, [*ON_ONE_RANK, "uneven", "all_input"]),
    "sharded_blocks": (2, 0.25, 0.0, [*ON_ONE_RANK, "uneven", "all_input"]),
    "routed": (2, 0.2, 0.0, [*ON_ONE_RANK, "more_work", "all_input"]),
    "padded": (3, 0.15, 0.0, [*ON_ONE_RANK, "more_work", "uneven"]),
    "line_search": (2, 0.2, 0.0, [*ON_ONE_RANK, "uneven", "all_python"]),
    "delayed_actor": (2, 0.12, 0.0, [*ON_ONE_RANK, "more_work", "all_input"]),
    "counted_tokens": (3, 0.2, 0.0, [*ON_ONE_RANK, "uneven", "all_python"]),
    "mined_negatives": (2, 0.25, 0.0, [*ON_ONE_RANK, "more_work", "all_input"]),
    "bucketed": (2, 0.15, 0.0, [*ON_ONE_RANK, "more_work", "all_python"]),
    "split_sequences": (3, 0.2, 0.0, [*ON_ONE_RANK, "uneven", "all_input"]),
    "validated": (2, 0.2, 0.0, [*ON_ONE_RANK, "more_work", "all_input"]),
    "self_conditioned": (2, 0.15, 0.0, [*ON_ONE_RANK, "more_work", "all_input"]),
    "chunked_loss": (2, 0.25, 0.0, [*ON_ONE_RANK, "uneven", "all_input"]),
    "averaged_weights": (3, 0.1, 0.0, [*ON_ONE_RANK, "uneven", "all_python"]),
}
# The cause that each fault must be given, and the function, if one is at fault.
EXPECTED = {
    "machine": ("compute", None),
    "more_work": ("compute", None),
    "uneven": ("compute", None),
    "stage": ("compute", None),
    "gc": ("gc", "collect_garbage"),
    "input": ("input", "decode_samples"),
    "all_input": ("input", "decode_samples"),
    "spike": ("input", "download_shard"),
    "all_python": (None, "log_metrics"),
    "hang": (None, "wait_for_ever"),
}
REASONS = {
    "machine": (None, "slower_machine"),
    "more_work": ("more_work",),
    "uneven": ("more_work",),
    "stage": ("pipeline_stage",),
}


@dataclass
class Run:
    name: str
    family: str
    fault: str
    culprit: int
    size: float
    jitter: float
    error: str = ""
    blames_innocent: bool = False
    lateness: float | None = None
    """The time to its first answer, as a share of what is allowed."""
    cost_error: float | None = None
    settled_cost_error: float | None = None
    error_by_turns: float | None = None
    """Of its settled cost, against steps with and without the fault in turn, which drift cannot blur."""
    costs: list[tuple[float, float]] = field(default_factory=list)
    """The stated seconds and the real ones, of each answer."""
    has_function: bool | None = None
    times: dict[int, float] = field(default_factory=dict, repr=False)

    @property
    def ranks(self) -> int:
        return FAMILIES[self.family][0]

    @property
    def on_gpu(self) -> bool:
        return self.family.endswith(ON_GPU)

    @property
    def load(self) -> int:
        """Its ranks, and more for one that keeps a core busy, which would slow the jobs beside it."""
        return self.ranks + BUSY_LOAD * (self.fault == "gc" or FAMILIES[self.family][2] > 0)

    def plan(self, home: Path) -> dict:
        _, step_seconds, real, _ = FAMILIES[self.family]
        about = {"family": self.family.partition(",")[0], "ranks": self.ranks, "step_seconds": step_seconds}
        fault = {"fault": self.fault, "culprit": self.culprit, "size": self.size, "jitter": self.jitter}
        return (
            about
            | fault
            | {"real": real, "device": "cuda" if self.on_gpu else "cpu", "home": str(home / self.name)}
        )

    def is_named_by(self, finding: LiveFinding) -> bool:
        if EXPECTED[self.fault][0] not in (None, finding.cause) or (finding.kind == "hang") != (
            self.fault == "hang"
        ):
            return False
        if finding.reason not in REASONS.get(self.fault, (None,)):
            return False
        if self.fault == "uneven":
            return finding.rotating
        return finding.ranks == ([] if self.fault in ON_ALL or self.ranks == 1 else [self.culprit])

    def pace(self, first: int, last: int) -> float:
        """The mean step in this range. Rollouts and meetings count, in whole rounds, but no evaluation."""
        steps = [self.times[step] - self.times[step - 1] for step in range(first, last + 1)]
        if self.family in ("rollouts", "local_sgd"):
            return statistics.fmean(steps[len(steps) % ROLLOUT_PERIOD :] or steps)
        return statistics.fmean(each for each in steps if each < 3 * statistics.median(steps))


def run(machine: Machine) -> Iterator[Figure]:
    runs = _draw()
    batch: list[Run] = []
    for each in sorted(runs, key=lambda each: each.on_gpu):
        if sum(other.load for other in batch) + each.load > RANKS_AT_ONCE or (
            batch and batch[0].on_gpu != each.on_gpu
        ):
            _perform(batch)
            batch = []
        batch.append(each)
    _perform(batch)
    yield from _figures(runs)


def _draw() -> list[Run]:
    choices = random.Random(SEED)
    families = os.environ["FAMILIES"].split(";") if "FAMILIES" in os.environ else USUAL_FAMILIES
    pairs = [(family, fault) for family in families for fault in FAMILIES[family][3]]
    pairs += [
        (families[index % len(families)], "none")
        for index in range(HEALTHY_RUNS * len(families) // len(USUAL_FAMILIES))
    ]
    choices.shuffle(pairs)
    return [
        Run(
            f"run{index}",
            family,
            fault,
            choices.randrange(FAMILIES[family][0]),
            choices.uniform(0.25, 1.0),
            choices.choice((0.02, 0.1)),
        )
        for index, (family, fault) in enumerate(pairs)
    ]


def _figures(runs: list[Run]) -> Iterator[Figure]:
    faulty, healthy = (
        [each for each in runs if (each.fault == "none") == wanted] for wanted in (False, True)
    )
    for family, those in group_by(faulty, lambda each: each.family).items():
        yield Figure(f"{family}: right", sum(not each.error for each in those), "", None, f"of {len(those)}")
    right = [each for each in faulty if not each.error]
    missed = len(faulty) - len(right)
    yield Figure("faults missed", 100 * missed / len(faulty), "%", 5, f"{missed} of {len(faulty)} runs")
    yield Figure(
        "runs that name an innocent rank",
        sum(each.blames_innocent for each in runs),
        "",
        0,
        f"of {len(runs)}",
    )
    alarms = sum(bool(each.error) for each in healthy)
    yield Figure(
        "healthy runs with a finding", alarms, "", 0, f"of {len(healthy)}, each {WATCHED_SECONDS:.0f} s"
    )
    delays = [each.lateness for each in right if each.lateness is not None]
    yield Figure(
        "named late",
        sum(each > 1 for each in delays),
        "",
        0,
        f"of {len(delays)}; the median took {statistics.median(delays):.0%} of its time",
    )
    for what, name, most in (
        ("first costs that are over 15% off the rise in step time", "cost_error", None),
        ("settled costs that are over 15% off the rise in step time", "settled_cost_error", 0),
        ("settled costs that are over 15% off the gain measured by turns", "error_by_turns", 0),
    ):
        errors = [abs(error) for each in right if (error := getattr(each, name)) is not None]
        yield Figure(
            what,
            sum(each > MOST_COST_ERROR for each in errors),
            "",
            most,
            f"of {len(errors)}; the median is off by {statistics.median(errors or [0]):.0%}",
        )
    functions = [each.has_function for each in right if each.has_function is not None]
    yield Figure(
        "first answers without their function", functions.count(False), "", 0, f"of {len(functions)}"
    )


def _perform(runs: list[Run]) -> None:
    with contextlib.closing(Machine()) as machine:
        os.environ.update(machine.environment)
        if runs[0].on_gpu:
            SimulatedGpus(machine)
        for each in runs:
            (machine.home / each.name).mkdir()
        job = machine.launch(JOBS / "families.py", json.dumps([each.plan(machine.home) for each in runs]))
        # They are watched from when all have started, so that no job's start-up slows another's steps.
        deadline = time.time() + START_SECONDS
        while not all(len(_read_times(each, machine)) > 3 for each in runs):
            assert time.time() < deadline, job.stderr[-3000:]
            time.sleep(0.2)
        with ThreadPoolExecutor(len(runs)) as pool:
            list(pool.map(lambda each: _watch(each, machine), runs))
    for each in runs:
        if (
            each.error
            or (each.lateness or 0) > 1
            or max(abs(each.settled_cost_error or 0), abs(each.error_by_turns or 0)) > MOST_COST_ERROR
            or each.has_function is False
        ):
            print(f"       {each}", flush=True)


def _read_times(run: Run, machine: Machine) -> dict[int, float]:
    with contextlib.suppress(FileNotFoundError):
        lines = (machine.home / run.name / "times").read_text().split("\n")[:-1]
        run.times = {int(step): float(at) for step, at in map(str.split, lines)}
    return run.times


def _tell(run: Run, machine: Machine, name: str, step: int) -> None:
    (draft := machine.home / run.name / "draft").write_text(str(step))
    draft.rename(draft.with_name(name))


def _watch(run: Run, machine: Machine) -> None:
    began, first_step, onset, allowed, judged = time.time(), max(run.times) + 1, 0, 0.0, False
    give_up_at = began + WATCHED_SECONDS
    with Client() as client:
        while time.time() < give_up_at:
            step = max(_read_times(run, machine))
            if run.fault != "none" and not onset and time.time() > began + QUIET_SECONDS and step > 25:
                onset, pace = step + 4, run.pace(first_step, step)
                _tell(run, machine, "onset", onset)
                steps = 3 * SPIKE_PERIOD if run.fault == "spike" else 20
                allowed = max(15.0, steps * pace * (1 + run.size))
                give_up_at = time.time() + 1.5 * allowed
            with contextlib.suppress(NotFoundError):
                diagnosis = client.diagnose(run.name)
                judged |= diagnosis.verdict == "healthy"
                if diagnosis.findings:
                    _record(run, machine)
                    _score(run, diagnosis.findings, first_step, onset, allowed)
                    return _ask_again(run, machine, client, first_step, onset)
            time.sleep(1)
    _record(run, machine)
    if run.fault != "none" or not judged:
        run.error = f"it said: {diagnosis.verdict} {diagnosis.notes}"
    return None


def _score(run: Run, findings: list[LiveFinding], first_step: int, onset: int, allowed: float) -> None:
    has_begun, found = onset - 1 in run.times, findings[0]
    guilty = {run.culprit} if has_begun and run.fault not in (*ON_ALL, "uneven") else set()
    run.blames_innocent = any(set(each.ranks) - guilty for each in findings if not each.rotating)
    if not has_begun or len(findings) > 1 or not run.is_named_by(found):
        run.error = "; ".join(f"{each.summary} {each.evidence}" for each in findings)
        return
    run.lateness = (time.time() - run.times[onset - 1]) / allowed
    if function := EXPECTED[run.fault][1]:
        run.has_function = bool(found.location and found.location.function == function)
    if run.fault != "hang":
        run.cost_error = _cost_error(run, found, first_step, onset)


def _ask_again(run: Run, machine: Machine, client: Client, first_step: int, onset: int) -> None:
    if run.cost_error is None:
        return
    time.sleep(max(0.0, run.times[onset - 1] + SETTLED_SECONDS - time.time()))
    found = next(filter(run.is_named_by, client.diagnose(run.name).findings), None)
    _read_times(run, machine)
    _record(run, machine, " settled")
    run.settled_cost_error = _cost_error(run, found, first_step, onset) if found else -1.0
    is_doubted = abs(run.settled_cost_error) > MOST_COST_ERROR or os.environ.get("TURNS") == "all"
    if found and run.fault != "spike" and is_doubted:
        run.error_by_turns = found.seconds_per_step / _gain_by_turns(run, machine) - 1


def _gain_by_turns(run: Run, machine: Machine) -> float:
    """What removing the fault gains, while the jobs beside it go on as they were at the answer."""
    _tell(run, machine, "turns", first := max(run.times) + STEPS_A_TURN)
    time.sleep(TURNS_SECONDS)
    starts = range(first, max(_read_times(run, machine)) - STEPS_A_TURN, STEPS_A_TURN)
    paces = [run.pace(start, start + STEPS_A_TURN - 1) for start in starts]
    return statistics.fmean(paces[1::2]) - statistics.fmean(paces[::2])


def _cost_error(run: Run, found: LiveFinding, first_step: int, onset: int) -> float:
    if run.fault == "spike":
        loaders = 2 if run.family == "two_tasks" else 1  # Each has the download.
        return found.seconds_per_step / (loaders * run.size * FAMILIES[run.family][1]) - 1
    gain = run.pace(onset + 1, max(run.times)) - run.pace(first_step, onset - 1)
    run.costs.append((round(found.seconds_per_step, 4), round(gain, 4)))
    return found.seconds_per_step / gain - 1


def _record(run: Run, machine: Machine, when: str = "") -> None:
    if folder := os.environ.get("RECORD"):
        reply = read_vitals([machine.runtime_dir], RanksRequest(job_id=run.name))
        (Path(folder) / f"{run.name} {run.family} {run.fault} {run.culprit}{when}.pb").write_bytes(
            reply.SerializeToString()
        )
