"""A fault that begins in a simulated job whose steps are irregular anyway, for harmless reasons."""

import random
from collections import Counter
from dataclasses import dataclass

from gpuprof_protos.formats.ledger import Pause
from tests.support.simulated import diagnose, simulate

# In a usual step of 0.1 s.
COST = 0.03


def _batch_of(size, *, is_seen=True):
    return {"forward": 0.00035 * (size - 100), "backward": 0.0005 * (size - 100), "work": size * is_seen}


# What each adds to a rank's step. `luck` is from 0 to 1, and the same on all ranks in a step.
HABITS = {
    "none": lambda *_: {},
    "checkpoints": lambda rank, step, _: (
        {"other": 2, "pause": Pause.CHECKPOINT} if rank == step % 70 == 0 else {}
    ),
    "evaluations": lambda _, step, __: {} if step % 130 else {"other": 6, "pause": Pause.EVALUATION},
    "rollouts": lambda _, step, __: {} if step % 8 else {"forward": 0.6},
    "skipped steps": lambda _, step, __: (
        {} if step % 37 else {"forward": 0.035, "backward": 0.055, "passes": 2}
    ),
    "varied batches": lambda _, __, luck: _batch_of(60 + 80 * luck),
    "unseen batches": lambda _, __, luck: _batch_of(60 + 80 * luck, is_seen=False),
    "sorted batches": lambda _, step, __: _batch_of(150 - step % 100),
    "alternating": lambda _, step, __: _batch_of(100 + 60 * (step % 2), is_seen=False),
    "two lengths": lambda _, __, luck: _batch_of(100 + 60 * (luck < 0.5), is_seen=False),
}
# Each fault's ranks, its phase, and the steps from one delay to the next.
FAULTS = {
    "slow machine": ([1], "forward", 1),
    "slow input on one rank": ([1], "input", 1),
    "download": ([1], "input", 31),
    "slow machines": ([], "backward", 1),
    "slow network": ([], "wait", 1),
    "slow input": ([], "input", 1),
    "slow logging": ([], "other", 1),
}


@dataclass(frozen=True)
class Case:
    habits: tuple[str, ...]
    fault: str | None
    onset: int = 600
    lasted_steps: int = 300
    scale: float = 1
    ranks: int = 3
    seed: int = 0

    @property
    def cost(self):
        return COST * self.scale

    def diagnose(self):
        steps = self.onset + self.lasted_steps
        return diagnose(simulate(self.ranks, steps, self._extra, scale=self.scale, seed=self.seed))

    def _extra(self, rank, step):
        luck, extra = random.Random(f"{self.seed} {step}").random(), Counter()
        for habit in self.habits:
            extra.update(HABITS[habit](rank, step, luck))
        if self.fault and step > self.onset:
            ranks, phase, period = FAULTS[self.fault]
            extra[phase] += COST * period * (rank in (ranks or [rank]) and (step - 3) % period == 0)
        return extra
