"""The functions that a script can call."""

import multiprocessing
import operator
import os

from gpuprof_agent import injection, lifecycle, torch_private
from gpuprof_agent.sources import function, selection
from gpuprof_protos.manifest import MAX_STEP_NUMBER
from gpuprof_protos.names import parse_step_function


def start(*, job: str | None = None, step_on: str | None = None) -> bool:
    """Start the agent in this process, and say whether it is running. Calling it again does no harm.

    `job` and `step_on` mean the same as the flags of `gpuprof-ctl run`, which win if both are given.
    Call it on the training thread. Only a malformed argument raises.
    """
    if step_on:
        parse_step_function(step_on)
    if injection.switched_off():
        return False
    if job:
        lifecycle.name_job(job)
    injection.install()
    if step_on and not os.environ.get("GPUPROF_STEP_ON"):
        function.follow(step_on)
    # A spawned worker imports the main script, and so runs any start() at its top level.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return False
    return lifecycle.activate(deliberately=True) is not None


@torch_private.hidden_from_dynamo
def step(global_step: int | None = None) -> None:
    """End a step here. `global_step` sets its number; repeating the current number ends no step."""
    if global_step is not None:
        global_step = operator.index(global_step)
        if not 0 <= global_step < MAX_STEP_NUMBER:
            raise ValueError(f"global_step must be from 0 to {MAX_STEP_NUMBER - 1}, not {global_step}")
    if lifecycle.agent is None:
        if injection.switched_off():
            return
        injection.install()
    selection.end_step(selection.EXPLICIT, global_step)
