"""Compiles, with no graph break allowed, code that holds our ranges; scripts a function in a window."""

import torch
import toy

import gpuprof_agent

graphs = []


def backend(graph, inputs):
    graphs.append(graph)
    return graph.forward


@gpuprof_agent.range("inner")
def inner(x):
    return x.sin()


@torch.compile(backend=backend, fullgraph=True)
def model(x):
    with gpuprof_agent.range("outer"):
        return inner(x) + 1


def scripted(x):
    with torch.autograd.profiler.record_function("scripted"):
        return x + 1


def use_compilers(recorded):
    model(torch.ones(2))
    if recorded == 1:
        assert torch.jit.script(scripted)(torch.ones(1)) == 2


toy.train(after_step=use_compilers)
print("graphs", len(graphs))
