"""The ledgers of ranks that wait for each other, side by side."""

import functools
from collections.abc import Sequence

import numpy as np

from gpuprof_analysis.diagnosis.speed import work_fit
from gpuprof_analysis.diagnosis.speed.ledger import COLUMNS, Flags, Floats, Ints, Ledger
from gpuprof_analysis.diagnosis.speed.pipelines import Pipeline
from gpuprof_protos.formats.ledger import COMPILE
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, GC, INPUT, OTHER, WAIT

# Ranks number their steps alike, so this is reached only by pages that are wrong.
_MOST_STEPS = 1024
# Where waits cannot be seen they hide in other phases, but never in these.
_FREE_OF_WAITS = [INPUT, GC, COMPILE]


class Table:
    """Its arrays are by rank, then by step. A step that a rank did not enter is a usual one there."""

    def __init__(self, ledgers: Sequence[Ledger], pipeline: Pipeline | None) -> None:
        self.ledgers, self.pipeline = ledgers, pipeline
        self.ranks = np.array([ledger.rank for ledger in ledgers])
        self.steps: Ints = np.unique(np.concatenate([ledger.steps for ledger in ledgers]))[-_MOST_STEPS:]
        shape = (len(ledgers), len(self.steps))
        self.times: Floats = np.zeros((*shape, COLUMNS), np.float32)
        self.work: Floats = np.zeros(shape, np.float32)
        self.passes: Floats = np.zeros(shape, np.float32)
        self.pauses: Ints = np.zeros(shape, np.int8)
        self.present: Flags = np.zeros(shape, np.bool_)
        for row, ledger in enumerate(ledgers):
            kept = ledger.steps >= self.steps[0]
            at = row, np.searchsorted(self.steps, ledger.steps[kept])
            self.times[at], self.work[at], self.present[at] = ledger.times[kept], ledger.work[kept], True
            self.passes[at], self.pauses[at] = ledger.passes[kept], ledger.pauses[kept]
        self.measured = self.present & (self.passes >= 0)
        # In a large job some rank always has yet to publish its newest step.
        self.quorum = len(ledgers) - len(ledgers) // 10
        self.shared: Flags = self.measured.sum(0) >= self.quorum
        basis = self.shared if self.shared.any() else slice(None)
        self.usual: Floats = np.median(self.times[:, basis], axis=1)
        self.usual_wall: Floats = np.median(self.times[:, basis].sum(-1), axis=1)
        self.times = np.where(self.present[..., None], self.times, self.usual[:, None])
        self.hides_waits = any(ledger.hides_waits for ledger in ledgers)
        self.visible: Flags = (
            np.isin(range(COLUMNS), _FREE_OF_WAITS) if self.hides_waits else np.arange(COLUMNS) != WAIT
        )

    @functools.cached_property
    def peers(self) -> list[Ints]:
        """The sets of ranks that do the same work: a pipeline's stages, or else all ranks."""
        return list(self.pipeline.members) if self.pipeline else [np.arange(len(self.ledgers))]

    @functools.cached_property
    def seconds_for_work(self) -> Floats:
        """How much of each step's time its work explains, beyond that of the mean work."""
        explained = np.zeros_like(self.work)
        trained = self.measured & (self.pauses == 0) & (self.work > 0)
        for peers in self.peers if not self.hides_waits else ():
            known = trained[peers]
            if known.any(1).all():
                work, times = self.work[peers].astype(float), self.times[peers]
                computing = times[..., FORWARD] + times[..., BACKWARD]
                # A frozen model outside DDP runs in `other`. Only batches that vary tell it from slow Python.
                if work_fit.is_varied(work, known):
                    # One long upload would outweigh all the other steps.
                    computing += np.minimum(times[..., OTHER], self.usual_wall[peers, None])
                explained[peers] = work_fit.explained_by(work, computing, known)
        return explained

    def sampled(self, at: Ints) -> Flags:
        """Whether each rank took a stack sample inside the delay of the slow steps at these places."""
        steps = self.steps[at].tolist()
        sampled = ({each.step for each in ledger.notes.sightings if each.seconds} for ledger in self.ledgers)
        return np.array([[step in theirs for step in steps] for theirs in sampled])

    def step_times(self, own: Floats) -> Floats:
        """How long each step takes if the ranks work for these times, and otherwise only wait."""
        return self.pipeline.step_times(own) if self.pipeline else np.asarray(own.sum(-1).max(0))
