"""Put a `--light` window's notes into its trace: phases as ranges, and collectives as kernels' arguments."""

import bisect
import json
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gpuprof_analysis.finishing.kineto_export import CALLS, Batch, Event, text_of
from gpuprof_analysis.finishing.rank_notes import as_ranges, take_notes
from gpuprof_analysis.model.summary import is_communication
from gpuprof_analysis.readers.traces.header import Header, base_time_ns
from gpuprof_protos.formats import light_notes
from gpuprof_protos.formats.light_notes import Collective, LightNotes

_MOST_RANKS_LISTED = 30
# Where torch's name for a collective is not its range's.
_TORCH_NAMES = {
    "all_reduce": "allreduce",
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "_allgather_base",
    "all_gather_into_tensor_coalesced": "allgather_into_tensor_coalesced",
}


class LightWindow:
    """Adds a window's notes to the batches of its trace.

    A kernel leads to its launch, that to torch's range around it, and that to a noted collective.
    """

    def __init__(self, header: Header) -> None:
        """Takes the notes out of the header."""
        self._notes = take_notes(header, light_notes.KEY, light_notes.VERSION, LightNotes)
        self._base_ns = 0
        self._process: int | str = 0
        self._kernels: Batch = []
        self._ranges: dict[int | str, list[Event]] = defaultdict(list)
        self._launches: dict[int | str, array[float]] = defaultdict(lambda: array("d"))
        self.unnamed = 0
        """How many collectives the flight recorder lacked."""

    def take_from(self, batch: Batch) -> Batch:
        """Returns the batch without its collectives' kernels, whose launches may be yet to come."""
        kept = []
        for event, text in batch:
            if event.cat == "kernel" and is_communication(event.name):
                self._kernels.append((event, text))
                continue
            kept.append((event, text))
            if event.cat == "user_annotation":
                self._process = event.pid
                if event.name.startswith("nccl:"):
                    self._ranges[event.tid].append(event)
            elif event.cat in CALLS and "Launch" in event.name and event.correlation:
                self._launches[event.tid].extend((event.ts, event.correlation))
        return kept

    def rest(self, keys: Header) -> Batch:
        """Returns, after the last batch, the kernels that were held back and the phases.

        It needs all the keys, because older exports give their base time last.
        """
        self._base_ns = base_time_ns(keys)
        rest, launched = [], dict(self._collectives_by_launch())
        for event, text in self._kernels:
            if collective := launched.get(event.correlation):
                kernel = json.loads(text + b"}")
                kernel["args"] |= self._arguments(collective)
                text = text_of(kernel)
            elif event.correlation in launched:
                self.unnamed += 1
            rest.append((event, text))
        phases = ((f"gpuprof.{name}", start, end) for name, start, end in self._notes.phases)
        return rest + as_ranges("phases", self._process, phases, self._base_ns)

    def _collectives_by_launch(self) -> Iterator[tuple[int | None, Collective | None]]:
        noted = sorted(self._notes.collectives)
        noted_at = [self._microseconds(each.queued_ns) for each in noted]
        for thread, ranges in self._ranges.items():
            ranges.sort(key=lambda each: each.ts)
            starts, launches = [each.ts for each in ranges], iter(self._launches[thread])
            for launched_at, correlation in zip(launches, launches, strict=True):
                around = ranges[bisect.bisect(starts, launched_at) - 1]
                if around.ts <= launched_at <= around.ts + around.dur:
                    during = noted[
                        bisect.bisect_left(noted_at, around.ts) : bisect.bisect(noted_at, launched_at)
                    ]
                    named = [each for each in during if each.range_name == around.name]
                    yield int(correlation), named[0] if len(named) == 1 else None

    def _arguments(self, collective: Collective) -> dict[str, Any]:
        name = collective.range_name.removeprefix("nccl:").partition(" ")[0]
        if name == "coalesced":  # A batch of sends and receives, which torch does not describe either.
            return {}
        arguments: dict[str, Any] = {
            "Collective name": _TORCH_NAMES.get(name, name),
            "In msg nelems": 0 if "barrier" in name else collective.elements_in,
            "Out msg nelems": 0 if "barrier" in name else collective.elements_out,
            "dtype": collective.dtype,
            "Process Group Name": collective.group,
            "Seq": collective.sequence,
        }
        if group := self._notes.groups.get(collective.group):
            ranks = list(map(str, group.ranks))
            if len(ranks) > _MOST_RANKS_LISTED:
                ranks[_MOST_RANKS_LISTED - 1 : -1] = ["..."]
            arguments["Group size"] = len(group.ranks)
            arguments["Process Group Description"] = group.description
            arguments["Process Group Ranks"] = f"[{', '.join(ranks)}]"
        return arguments

    def _microseconds(self, epoch_ns: int) -> float:
        return (epoch_ns - self._base_ns) / 1000
