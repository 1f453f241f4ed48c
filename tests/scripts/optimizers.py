"""Ways of stepping that call the optimizer's hook more or less than once a step."""

import sys

import torch
import toy
from torch.profiler import record_function

job = toy.Toy()
parameters = list(job.model.parameters())


def two():
    optimizers = [torch.optim.SGD(parameters[:2], lr=0.01), torch.optim.Adam(parameters[2:])]
    for _ in toy.iterations():
        job.work()
        for optimizer in optimizers:
            optimizer.step()


def accumulation():
    for _ in toy.iterations():
        job.work()
        for _ in range(3):
            job.backward()
        job.optimizer.step()


def subclass():
    class Averaging(torch.optim.SGD):
        def step(self):
            super().step()
            with record_function("after the inherited step"):
                pass

    job.optimizer = Averaging(parameters, lr=0.01)
    toy.train(job)


def replaced():
    for _ in toy.iterations():
        job.step()
        job.optimizer = torch.optim.SGD(parameters, lr=0.01)


def retired():
    first = job.optimizer
    for _ in range(2):
        job.step()
    job.optimizer = torch.optim.Adam(parameters)
    toy.train(job)
    return first


def compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    step = torch.compile(torch.optim.Adam(parameters).step, backend=backend)
    for _ in toy.iterations():
        job.work()
        step()
        if job.steps == 3:
            compiled_at_first = len(graphs)
    print("graphs", compiled_at_first, len(graphs))


def inside_a_range():
    for _ in toy.iterations():
        with record_function("iteration"):
            job.step()
            torch.ones(2).sum()


def inside_backward():
    parameters[0].register_post_accumulate_grad_hook(lambda _: job.optimizer.step())
    for _ in toy.iterations():
        job.work()


globals()[sys.argv[1]]()
