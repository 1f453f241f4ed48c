"""Uses gpuprof_agent.range with no agent and no torch profiler."""

import asyncio

import gpuprof_agent


@gpuprof_agent.range("awaited")
async def awaited():
    await asyncio.sleep(0)


with gpuprof_agent.range("outer {braces}"):
    for _ in range(3):
        asyncio.run(awaited())
