"""Drive one capture across any list of nodes, so that every rank records the same steps."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from gpuprof_daemon import planning
from gpuprof_daemon.node import Node
from gpuprof_daemon.planning import CaptureSpec
from gpuprof_daemon.store import decode_manifest
from gpuprof_protos.errors import GpuprofError, NotFoundError
from gpuprof_protos.manifest import PENDING, Manifest, overall_state
from gpuprof_protos.names import check_capture_id
from gpuprof_protos.ranks import name_ranks
from gpuprof_protos.units import format_seconds
from gpuprof_protos.v1 import node_pb2 as pb

Item = TypeVar("Item")
Result = TypeVar("Result")

_ATTEMPTS = 8
_SHORTEST_LEAD_SECONDS, _LONGEST_FIRST_LEAD_SECONDS = 0.05, 0.15
_MOST_NODES_AT_ONCE = 64


@dataclass
class Part:
    """One node's share of a capture."""

    node: Node
    directory: Path
    manifest: Manifest
    waits_for_exit: bool


class Coordinator:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    def list_ranks(self) -> list[pb.ListRanksResponse]:
        return _each(lambda node: node.list_ranks(pb.ListRanksRequest()), self._nodes)

    def start(self, capture_id: str, spec: CaptureSpec) -> None:
        """Returns when the ranks are armed. If it raises, none stays reserved."""
        spec.check()
        chosen = self._choose(spec)
        try:
            began = time.monotonic()
            progress = self._reserve(capture_id, spec, chosen)
            if any(progress.values()):
                self._arm(capture_id, spec, _flat(chosen.values()), progress, time.monotonic() - began)
        except Exception:
            with contextlib.suppress(GpuprofError):
                self.cancel(capture_id)
            raise

    def parts(self, capture_id: str) -> list[Part]:
        return self._ask_about(capture_id, lambda node: node.get_capture)

    def cancel(self, capture_id: str) -> list[Part]:
        return self._ask_about(capture_id, lambda node: node.cancel)

    def list_captures(self) -> tuple[list[list[Part]], list[str]]:
        """Each capture's parts, oldest first, and warnings."""
        captures: dict[str, list[Part]] = {}
        replies = _each(lambda node: node.list_captures(pb.ListCapturesRequest()), self._nodes)
        for node, reply in zip(self._nodes, replies, strict=True):
            for capture in reply.captures:
                captures.setdefault(capture.capture_id, []).append(_part(node, capture))
        ordered = sorted(captures.values(), key=lambda parts: parts[0].manifest.created_at)
        return ordered, _flat(reply.warnings for reply in replies)

    def _ask_about(
        self, capture_id: str, call: Callable[[Node], Callable[[pb.CaptureRequest], pb.Capture]]
    ) -> list[Part]:
        request = pb.CaptureRequest(capture_id=check_capture_id(capture_id))

        def ask(node: Node) -> Part | NotFoundError:
            try:
                return _part(node, call(node)(request))
            except NotFoundError as error:
                return error

        answers = _each(ask, self._nodes)
        if parts := [answer for answer in answers if isinstance(answer, Part)]:
            return parts
        raise NotFoundError(str(answers[0]))

    def _choose(self, spec: CaptureSpec) -> dict[Node, list[pb.Rank]]:
        """A duration can be turned into steps only once the ranks have a step time."""
        deadline = time.monotonic() + spec.options.timeout_seconds
        while True:
            listed = [list(reply.ranks) for reply in self.list_ranks()]
            chosen = planning.choose_ranks(_flat(listed), spec)
            untimed = [rank.rank for rank in chosen if not rank.step_seconds and not rank.error]
            if spec.steps is not None or not untimed:
                wanted = set(map(id, chosen))
                shares = ([rank for rank in ranks if id(rank) in wanted] for ranks in listed)
                return {node: share for node, share in zip(self._nodes, shares, strict=True) if share}
            if time.monotonic() > deadline:
                raise GpuprofError(
                    f"--duration needs a step time, and {name_ranks(untimed)} had none after "
                    f"{format_seconds(spec.options.timeout_seconds)}; use --steps, or raise --timeout"
                )
            time.sleep(0.1)

    def _reserve(
        self, capture_id: str, spec: CaptureSpec, chosen: dict[Node, list[pb.Rank]]
    ) -> dict[Node, list[pb.Progress]]:
        found = _flat(chosen.values())
        warnings = []
        if spec.ranks is None and len(found) < found[0].world_size:
            alive = name_ranks(rank.rank for rank in found)
            warnings.append(f"the job has {found[0].world_size} ranks, but only {alive} could be found")

        def reserve(node: Node) -> list[pb.Progress]:
            request = pb.ReserveRequest(
                capture_id=capture_id,
                job_id=chosen[node][0].job_id,
                ranks=[rank.rank for rank in chosen[node]],
                options=pb.Options(**asdict(spec.options)),
                include_dead=spec.ranks is None,
                warnings=warnings,
            )
            return list(node.reserve(request).ranks)

        # The first node alone decides between rival clients, so that they do not split the nodes.
        first, *rest = chosen
        return dict(zip(chosen, [reserve(first), *_each(reserve, rest)], strict=True))

    def _arm(
        self,
        capture_id: str,
        spec: CaptureSpec,
        listed: list[pb.Rank],
        progress: dict[Node, list[pb.Progress]],
        round_trip: float,
    ) -> None:
        ranks = _flat(progress.values())
        aligned = spec.at_step is not None or planning.move_together(listed, ranks, round_trip)
        fastest = min(rank.step_seconds for rank in ranks)
        steps = {rank.rank: spec.steps_at(fastest if aligned else rank.step_seconds) for rank in ranks}
        lead = min(_SHORTEST_LEAD_SECONDS + round_trip, _LONGEST_FIRST_LEAD_SECONDS)
        for attempt in range(_ATTEMPTS):
            first_step = spec.at_step or (planning.first_step(ranks, lead, attempt) if aligned else 0)
            requests = {
                node: pb.ArmRequest(
                    capture_id=capture_id,
                    windows=[
                        pb.Window(rank=one.rank, first_step=first_step, steps=steps[one.rank])
                        for one in share
                    ],
                    aligned=aligned,
                    last_attempt=spec.at_step is not None or attempt == _ATTEMPTS - 1,
                )
                for node, share in progress.items()
                if share
            }
            began = time.monotonic()
            replies = _each(lambda item: list(item[0].arm(item[1]).ranks), list(requests.items()))
            progress = dict(zip(requests, replies, strict=True))
            ranks = _flat(replies)
            if not any(rank.missed for rank in ranks):
                return
            lead = max(lead, time.monotonic() - began)


def merge(parts: Sequence[Part]) -> Manifest:
    """One manifest for all nodes. Trace paths stay relative to each part's directory."""
    manifests = [part.manifest for part in parts]
    merged = Manifest(**vars(manifests[0]))
    merged.ranks = sorted(_flat(manifest.ranks for manifest in manifests), key=lambda result: result.rank)
    merged.warnings = list(dict.fromkeys(_flat(manifest.warnings for manifest in manifests)))
    merged.aligned = all(manifest.aligned for manifest in manifests)
    if all(manifest.finished for manifest in manifests):
        merged.state = overall_state(merged.ranks)
        merged.finished_at = max(manifest.finished_at or 0 for manifest in manifests)
    else:
        merged.state, merged.finished_at = PENDING, None
    return merged


def _part(node: Node, capture: pb.Capture) -> Part:
    return Part(
        node, Path(capture.directory), decode_manifest(capture.manifest_json.encode()), capture.waits_for_exit
    )


def _each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(len(items), _MOST_NODES_AT_ONCE)) as pool:
        return list(pool.map(function, items))


def _flat(groups: Iterable[Iterable[Item]]) -> list[Item]:
    return [item for group in groups for item in group]
