"""Where this rank stands in each process group, from torch's flight recorder."""

from typing import Any

from gpuprof_agent import torch_private
from gpuprof_agent.profiler import cupti
from gpuprof_protos.page import GroupProgress
from gpuprof_protos.vitals import MOST_GROUPS, Group


def progress() -> list[GroupProgress]:
    """Takes microseconds."""
    return [
        GroupProgress(
            f"{backend}:{index}",
            max(0, int(status["last_enqueued_collective"])),
            max(0, int(status["last_completed_collective"])),
        )
        for backend, record in torch_private.flight_records(entries=False).items()
        for index, status in record.get("pg_status", {}).items()
    ][:MOST_GROUPS]


def memberships() -> list[Group]:
    return [Group(name[:40]) for name in torch_private.process_group_names()[:MOST_GROUPS]]


def positions() -> list[Group]:
    """Holds the GIL for tens of milliseconds, so it is only for a rank that has stalled.

    NCCL's entries query their CUDA events, which from this thread could break a graph's capture.
    """
    records = torch_private.flight_records(entries=True, with_nccl=not cupti.has_captured_graph()).values()
    entries = [entry for record in records for entry in record.get("entries", [])]
    if not entries:
        return memberships()
    # The members of a batch are never retired. The batch's own entry, which has their numbers, is.
    batches = {_numbers(each) for each in entries if "coalesced" in each["profiling_name"] and _is_over(each)}
    groups = {group.name: Group(group.name, 0) for group in memberships()}
    for entry in entries:
        name, number = str(entry["process_group"][0])[:40], int(entry["collective_seq_id"])
        known = groups.get(name, Group(name))
        if known.waiting_in or _is_over(entry) or _numbers(entry) in batches:
            groups[name] = Group(name, number, known.waiting_in, known.waiting_number)
        else:
            operation = str(entry["profiling_name"]).partition(":")[2] or entry["profiling_name"]
            groups[name] = Group(name, number, str(operation)[:40], number)
    return sorted(groups.values(), key=lambda group: not group.waiting_in)[:MOST_GROUPS]


def _is_over(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"] or entry.get("state") == "completed")


def _numbers(entry: dict[str, Any]) -> tuple[object, ...]:
    return entry["process_group"][0], entry["collective_seq_id"], entry.get("p2p_seq_id")
