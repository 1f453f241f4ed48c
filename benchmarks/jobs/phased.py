"""DDP jobs of two ranks, one for each length of step, that measure what their agents cost them.

Sleeps stand for a device's work. Each rank prints the shares of its time as a line of JSON. An argument such
as `0.1,restless` asks for a job whose pace never settles.
"""

import gc
import itertools
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch._dynamo  # The optimizer would import it in each rank.
from torch import distributed, nn
from torch.utils.data import DataLoader, IterableDataset

from gpuprof_agent.startup import lifecycle
from gpuprof_agent.telemetry.allowance import Need
from gpuprof_agent.telemetry.phases import probes

RANKS = 2
# A new rank does more for its first 20 s, as one does whose steps have just become slower.
STARTING_SECONDS, NEW_SECONDS, SETTLING_SECONDS = 4, 12, 12
# In this time a restless job saves up for another close look, and takes it. The others are measured for as
# long, since a job that had the machine to itself would find its caches warmer.
MEASURED_SECONDS = 245
BLOCKS, TURN_SECONDS = 10, 0.4
PACES, STEPS_AT_A_PACE, SECONDS_AT_A_PACE = (0.8, 1.2), 8, 4
# Putting the agent in or taking it out slows the next steps.
STEPS_AFTER_A_SWITCH = 2


class Batches(IterableDataset):
    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        while True:
            yield torch.ones(8, 32), torch.ones(8, 32)


class Device(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, seconds):
        context.seconds = seconds
        time.sleep(0.4 * seconds)
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.6 * context.seconds)
        return gradient, None


class Rank:
    def __init__(self, step_seconds: float, paces: tuple[float, ...]) -> None:
        self._seconds, self._agent = step_seconds, lifecycle.agent
        run = max(STEPS_AT_A_PACE, round(SECONDS_AT_A_PACE / step_seconds))
        self._lengths = itertools.cycle([pace * step_seconds for pace in paces for _ in range(run)])
        self._model = nn.parallel.DistributedDataParallel(nn.Linear(32, 32))
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0)
        self._batches = iter(DataLoader(Batches(), batch_size=None))

    def step(self) -> float:
        """Take a step, and return the CPU time that it took this thread."""
        began = time.thread_time()
        self._optimizer.zero_grad()
        inputs, targets = next(self._batches)
        (Device.apply(self._model(inputs), next(self._lengths)) - targets).sum().backward()
        self._optimizer.step()
        return time.thread_time() - began

    def agents_share(self, seconds: float) -> float:
        """Train for about so long, and return the share of a core that the agent's threads took."""
        began, before = time.monotonic(), _agent_seconds()
        for _ in range(round(seconds / self._seconds)):
            self.step()
        return (_agent_seconds() - before) / (time.monotonic() - began)

    def measured_share(self) -> float:
        return 2.0 ** -self._agent._publisher._signals["phases"]._sampler._level

    def spend_savings(self) -> None:
        """As the first minutes of a restless job do."""
        while self._agent._publisher._attention._allowance.take(1, Need.SLOWDOWN):
            pass

    def added_to_steps(self) -> list[float]:
        """What the agent adds to the training thread, from neighbouring runs of steps with and without it."""
        length = max(round(TURN_SECONDS / self._seconds), 4) + STEPS_AFTER_A_SWITCH
        turns = {True: self._with_agent, False: self._without_agent}
        added, choices = [], random.Random(0)
        for _ in range(round(MEASURED_SECONDS / (2 * length * self._seconds))):
            # The ranks take opposite turns, so that a change in the machine's speed cancels in their mean.
            first = (choices.random() < 0.5) == bool(distributed.get_rank())
            times = {on: turns[on](length)[STEPS_AFTER_A_SWITCH:] for on in (first, not first)}
            added.append((statistics.fmean(times[True]) - statistics.fmean(times[False])) / self._seconds)
        return added

    def _with_agent(self, count: int) -> list[float]:
        return [self.step() for _ in range(count)]

    def _without_agent(self, count: int) -> list[float]:
        steps, ddp = self._agent.steps, nn.parallel.DistributedDataParallel
        optimizers = sys.modules["torch.optim.optimizer"]
        hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks, gc.callbacks
        ours, wrapper, chores = [each.copy() for each in hooks], ddp._pre_forward, steps.on_due
        for each in hooks:
            each.clear()
        ddp._pre_forward, steps.on_due = wrapper.__wrapped__, lambda: None
        probes.end()
        times = []
        for _ in range(count):
            times.append(self.step())
            steps.boundary()  # Outside the timing, so that the agent sees no pause.
        hooks[0].update(ours[0])
        hooks[1].update(ours[1])
        hooks[2].extend(ours[2])
        ddp._pre_forward, steps.on_due = wrapper, chores
        return times


def _agent_seconds() -> float:
    """The CPU time of every thread but the training thread and torch's, which have names."""
    others = (task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid()))
    others = (task for task in others if not (task / "comm").read_text().startswith(("pt_", "gloo")))
    return sum(int((task / "schedstat").read_text().split()[0]) for task in others) / 1e9


def measure(job: str, number: int) -> None:
    step_seconds, _, is_restless = job.partition(",")
    os.environ.update(RANK=str(number), WORLD_SIZE=str(RANKS))
    store = f"file://{Path.cwd()}/store-{job}"
    distributed.init_process_group("gloo", store, rank=number, world_size=RANKS)
    rank = Rank(float(step_seconds), PACES if is_restless else (1.0,))
    _, new, _ = map(rank.agents_share, (STARTING_SECONDS, NEW_SECONDS, SETTLING_SECONDS))
    if is_restless:
        rank.spend_savings()
    steady = [rank.agents_share(MEASURED_SECONDS / BLOCKS) for _ in range(BLOCKS)]
    shares = {"new": [new], "steady": steady, "measured": [rank.measured_share()]}
    line = json.dumps([job, shares | {"in_steps": rank.added_to_steps()}])
    os.write(1, f"{line}\n".encode())


gc.freeze()
ranks = [(job, number) for job in sys.argv[1:] for number in range(RANKS)]
for place in ranks:
    if os.fork() == 0:
        measure(*place)
        raise SystemExit
sys.exit(sum(os.wait()[1] for _ in ranks) > 0)
