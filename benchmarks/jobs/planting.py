"""What every family of jobs is made of: a model, batches and a loop, with the faults planted in them.

Sleeps stand for a device's work, except for the share that a plan asks to be real. A fault begins at the step
in the job's file `onset`. From the step in its file `turns`, it is removed and put back every few steps.
"""

import gc
import itertools
import json
import random
import threading
import time
from types import SimpleNamespace

import torch
from torch import nn
from torch.distributed import pipelining
from torch.utils.data import DataLoader, IterableDataset

ROWS, WIDTH, MICROBATCHES, SPIKE_PERIOD = 32, 16, 4, 20
STEPS_A_TURN = 8
plan = SimpleNamespace(step=1, onset=None, turns=None)
"""The job's plan, with this process's rank and step."""


def is_faulty(fault, *, anywhere=False):
    return (
        plan.fault == fault
        and plan.onset is not None
        and plan.step >= plan.onset
        and (
            plan.turns is None or plan.step < plan.turns or (plan.step - plan.turns) // STEPS_A_TURN % 2 == 1
        )
        and (anywhere or plan.rank == plan.culprit)
    )


def spend(share):
    seconds = share * plan.step_seconds * random.uniform(1 - plan.jitter, 1 + plan.jitter)
    if plan.device == "cuda":  # The simulated GPU takes this for nanoseconds.
        torch.cuda._sleep(int(seconds * 1e9))
        return
    square, until = torch.ones(128, 128), time.thread_time() + plan.real * seconds
    while plan.real and time.thread_time() < until:
        square @ square
    time.sleep((1 - plan.real) * seconds)


class Device(torch.autograd.Function):
    """Takes `share` of a step for a batch of the usual size, two fifths of it in the forward pass."""

    @staticmethod
    def forward(context, inputs, share):
        slowness = 1 + plan.size * is_faulty("machine")
        if is_faulty("stage", anywhere=True):
            slowness = 1 + plan.size * (1 if plan.rank == plan.culprit else -1 / (plan.ranks - 1))
        context.share = share * slowness * len(inputs) / ROWS
        spend(0.4 * context.share)
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        spend(0.6 * context.share)
        return gradient, None


class Block(nn.Module):
    def __init__(self, share=1.0):
        super().__init__()
        self.up, self.down, self.share = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), share
        self.to(plan.device)

    def forward(self, inputs):
        inputs = inputs.to(plan.device, non_blocking=True)
        return Device.apply(inputs + self.down(self.up(inputs).relu()), self.share)


def download_shard():
    time.sleep(plan.size * SPIKE_PERIOD * plan.step_seconds)


def decode_samples(share):
    time.sleep(share * plan.size * plan.step_seconds)


def log_metrics():
    until = time.monotonic() + plan.size * plan.step_seconds
    while time.monotonic() < until:
        json.dumps(list(range(100)))
        time.sleep(0.002)


def collect_garbage():
    until = time.monotonic() + plan.size * plan.step_seconds
    while time.monotonic() < until:
        gc.collect()


def wait_for_ever():
    threading.Event().wait()


def uneven_share(batch):
    """The ranks' shares always have a mean of 1, so that evening them out gives the job as it was before."""
    draw = random.Random(f"{plan.size} {batch}").uniform
    shares = [draw(0.2, 1.8) for _ in range(plan.ranks)]
    return shares[plan.rank] * plan.ranks / sum(shares)


class Batches(IterableDataset):
    def __init__(self, each_step=1):
        self.each_step = each_step

    def __iter__(self):
        for count in itertools.count():
            rows = ROWS * (1 + plan.size * is_faulty("more_work"))
            if is_faulty("uneven", anywhere=True):
                rows = ROWS * uneven_share(count)
            if is_faulty("input") or is_faulty("all_input", anywhere=True):
                decode_samples(1 / self.each_step)
            if (
                is_faulty("spike")
                and (plan.step - plan.onset) % SPIKE_PERIOD == 0
                and count % self.each_step == 0
            ):
                download_shard()
            yield torch.randn(round(rows), WIDTH, requires_grad=plan.family in ("pipeline", "gpipe"))


def batches(each_step=1):
    return iter(DataLoader(Batches(each_step), batch_size=None))


def end_step():
    if plan.device == "cuda":
        torch.cuda.synchronize()
    if plan.rank == 0:
        with open(plan.home / "times", "a") as times:
            print(plan.step, time.time(), file=times)
    plan.step += 1
    awaited = "onset" if plan.onset is None else "turns"
    if getattr(plan, awaited) is None and (plan.home / awaited).exists():
        setattr(plan, awaited, int((plan.home / awaited).read_text()))
    if is_faulty("gc"):
        collect_garbage()
    if is_faulty("all_python", anywhere=True):
        log_metrics()
    if is_faulty("hang"):
        wait_for_ever()


def train(model, work=None):
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0), batches()
    while True:
        work() if work else model(next(loader)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step()


def run_pipeline(schedule_kind):
    model, loader = Block(0.6), batches()
    if plan.fault == "stage" and plan.rank == plan.culprit:
        # A stage with the same parameters as the others would be a slower machine.
        model = nn.Sequential(model, nn.Linear(WIDTH, WIDTH))
    stage = pipelining.PipelineStage(model, plan.rank, plan.ranks, torch.device("cpu"))
    schedule = schedule_kind(stage, MICROBATCHES, loss_fn=nn.MSELoss())

    def work():
        batch = next(loader)
        is_first, is_last = plan.rank == 0, plan.rank == plan.ranks - 1
        schedule.step(*[batch] * is_first, **({"target": batch.detach()} if is_last else {}))

    train(model, work)
