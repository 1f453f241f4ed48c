"""Group ranks whose stacks are the same, so that the odd one stands out."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from gpuprof_protos.v1.node_pb2 import RankStacks


@dataclass
class Thread:
    name: str
    trains: bool
    frames: list[str]
    """Innermost first."""


@dataclass
class StackGroup:
    ranks: list[int]
    source: str | None
    threads: list[Thread]
    error: str | None


def group_stacks(stacks: Iterable[RankStacks], *, all_threads: bool) -> list[StackGroup]:
    """The smallest group comes first."""
    groups: dict[object, list[StackGroup]] = defaultdict(list)
    for each in sorted(stacks, key=lambda each: each.rank):
        alone = _decode(each)
        if not all_threads:
            alone.threads = alone.threads[:1]
        groups[alone.error, tuple(sorted(tuple(thread.frames) for thread in alone.threads))].append(alone)
    merged = [
        StackGroup(
            [member.ranks[0] for member in members], members[0].source, members[0].threads, members[0].error
        )
        for members in groups.values()
    ]
    return sorted(merged, key=lambda group: len(group.ranks))


def _decode(stacks: RankStacks) -> StackGroup:
    if stacks.error:
        return StackGroup([stacks.rank], None, [], stacks.error)
    try:
        return StackGroup(
            [stacks.rank], stacks.source, msgspec.json.decode(stacks.threads_json, type=list[Thread]), None
        )
    except msgspec.DecodeError as error:
        return StackGroup([stacks.rank], None, [], f"its answer cannot be read: {error}")
