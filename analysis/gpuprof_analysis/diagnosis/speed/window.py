"""The latest usual steps, from which each cause that is found is taken away before the next is sought."""

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import Floats, Ints, Ledger
from gpuprof_analysis.diagnosis.speed.noise import Noise
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.vitals import WAIT


class Window:
    def __init__(self, table: Table, usual: Ints, length: int, other_seconds: float, noise: Noise) -> None:
        """`other_seconds` is what slow steps and pauses add to the average step."""
        self.table, self.noise, self._usual = table, noise, usual
        positions = usual[-length:]
        self.times: Floats = table.times[:, positions]
        self.own: Floats = self.times * table.visible
        """The ranks' time outside their waits, as it would be without the causes found so far."""
        self.work: Floats = table.work[:, positions]
        self.for_work: Floats = table.seconds_for_work[:, positions]
        self.steps: Ints = table.steps[positions]
        self.usual_seconds = float(np.median(noise.level(self.times.sum(-1))))
        self.step_seconds = self.usual_seconds + other_seconds
        self.doubt = max(ledger.doubt for ledger in table.ledgers)
        self.delays: Floats = np.array([ledger.cpu_delay for ledger in table.ledgers])

    def widened(self) -> "Window":
        """All the usual steps that the ledgers hold, with no cause taken away."""
        other_seconds = self.step_seconds - self.usual_seconds
        return Window(self.table, self._usual, len(self._usual), other_seconds, self.noise)

    def ledger(self, row: int | np.integer) -> Ledger:
        return self.table.ledgers[int(row)]

    def gain(self, better: Floats) -> Floats:
        """The seconds that each step would gain if the ranks' own times were `better`."""
        return self.table.step_times(self.own) - self.table.step_times(better)

    def waiting(self, rows: Ints) -> float:
        """The longest that any of these ranks waits in a step. No rank can cost the others more than that."""
        return np.inf if self.table.hides_waits else float(self.noise.level(self.times[rows, :, WAIT]).max())
