"""Many processes with real agents, forked so that they share one copy of torch. Each steps once a second."""

import os
import sys
import time

import gpuprof_agent
from gpuprof_agent import agent  # noqa: F401

count = int(sys.argv[1])
for rank in range(count):
    if os.fork() == 0:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(count))
        gpuprof_agent.start(job="many")
        while True:
            gpuprof_agent.step()
            time.sleep(1)
os.wait()
