"""When this process gets an agent, and when it loses it."""

import atexit
import multiprocessing.util
import threading
from typing import TYPE_CHECKING

import torch

from gpuprof_agent import failure

if TYPE_CHECKING:
    from gpuprof_agent.agent import Agent

agent: "Agent | None" = None
_job_name = ""
_forked_from_rank = False
_closed = False
_starting = threading.RLock()
# Finalising these in a child would close descriptors that it may since have reused.
_inherited: list["Agent"] = []


@failure.guarded
def activate(*, deliberately: bool) -> "Agent | None":
    """The running agent, started if need be. A mere step starts none in a rank's helper process."""
    global agent
    if agent or failure.off_reason or _closed or torch.utils.data.get_worker_info():
        return agent
    if _forked_from_rank and not deliberately:
        return None
    with _starting:
        if agent is None:
            # Imported late, so that launchers and workers never load gRPC.
            from gpuprof_agent.agent import Agent

            starting = Agent(_job_name)
            starting.start()
            agent = starting
            failure.on_turn_off = agent.turn_off
            _close_at_exit()
    return agent


@failure.guarded
def on_process_group() -> None:
    if agent:
        agent.identify(_job_name)
    else:
        activate(deliberately=True)


@failure.guarded
def name_job(name: str) -> None:
    global _job_name
    _job_name = name
    if agent:
        agent.identify(name)


def abandon_in_child() -> None:
    global agent, _forked_from_rank, _starting
    _starting = threading.RLock()
    if agent:
        _inherited.append(agent)
        agent, _forked_from_rank, failure.on_turn_off = None, True, None
        _inherited[-1].abandon_in_child()


def _close_at_exit() -> None:
    atexit.register(_close)
    # A rank that multiprocessing forked ends in os._exit, which skips atexit.
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _close, exitpriority=0)


@failure.guarded
def _close() -> None:
    global _closed
    if agent and not _closed:
        _closed = True
        agent.close()
