"""Starts the agent and ends its steps from code, numbering them from the argument if there is one."""

import sys

import toy

import gpuprof_agent

assert gpuprof_agent.start(job="from code")
print("started")
toy.wait_until_told("begin")
job = toy.Toy()
job.steps = int(sys.argv[1]) if sys.argv[1:] else 0


@gpuprof_agent.range("decorated")
def decorated():
    with gpuprof_agent.range("entered"):
        job.optimizer.step()


for _ in toy.iterations():
    job.work()
    decorated()
    decorated()
    if sys.argv[1:]:
        gpuprof_agent.step(global_step=job.steps)
        gpuprof_agent.step(global_step=job.steps)
    else:
        gpuprof_agent.step()
