"""One coordinator over several node services."""

from gpuprof_client.results import located
from gpuprof_daemon.coordinator import Coordinator
from gpuprof_daemon.node import NodeService
from gpuprof_daemon.planning import CaptureSpec
from gpuprof_daemon.retention import Retention
from gpuprof_protos.names import new_capture_id
from tests.support import traces
from tests.support.machine import wait_until


def test_ranks_on_two_nodes_record_the_same_steps(machine):
    homes = [machine.home / f"node{rank}" for rank in (0, 1)]
    for rank, home in enumerate(homes):
        places = {"GPUPROF_RUNTIME_DIR": str(home / "run"), "GPUPROF_DATA_DIR": str(home / "data")}
        machine.launch(
            "ddp.py",
            RANK=str(rank),
            WORLD_SIZE="2",
            INIT_METHOD=f"file://{machine.home}/store",
            GPUPROF_JOB="j",
            **places,
        )
    coordinator = Coordinator([NodeService([home / "run"], home / "data", Retention()) for home in homes])
    wait_until(
        lambda: [rank.step > 5 for reply in coordinator.list_ranks() for rank in reply.ranks] == [True] * 2
    )
    capture_id = new_capture_id()

    coordinator.start(capture_id, CaptureSpec(steps=5))

    wait_until(lambda: located(coordinator.parts(capture_id)).finished)
    capture = located(coordinator.parts(capture_id))
    assert (capture.state, capture.ranks[0].first_step) == ("complete", capture.ranks[1].first_step)
    for result, home in zip(capture.ranks, homes, strict=True):
        traces.assert_holds_exactly(result, 5)
        assert result.trace.startswith(str(home))
