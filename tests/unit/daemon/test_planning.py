import pytest

from gpuprof_daemon.coordinator import planning
from gpuprof_protos.errors import UsageError
from gpuprof_protos.v1.node_pb2 import Progress, Rank
from tests.support.simulated import report


@pytest.mark.parametrize(
    ("steps", "step_seconds", "grouped", "together"),
    [
        ([100, 101], 10, False, True),
        ([100, 140], 0.001, True, True),
        ([100, 140], 0.001, False, False),
        ([100, 140], 0.1, True, False),
        ([0, 140], 0, True, False),
    ],
)
def test_whether_ranks_move_together(steps, step_seconds, grouped, together):
    listed = [Rank(rank=rank, step=step, has_process_group=grouped) for rank, step in enumerate(steps)]
    reserved = [Progress(rank=rank.rank, step=rank.step, step_seconds=step_seconds) for rank in listed]

    assert planning.move_together(listed, reserved, 0.02) == together


@pytest.mark.parametrize(("queued", "together"), [(20, False), (40, True)])
def test_hosts_are_together_within_the_steps_that_they_queue_on_their_gpus(queued, together):
    listed = [Rank(rank=step, step=step, has_process_group=True, queued_steps=queued) for step in (100, 140)]
    reserved = [Progress(rank=rank.rank, step=rank.step, step_seconds=0.1) for rank in listed]

    assert planning.move_together(listed, reserved, 0.02) == together


@pytest.mark.parametrize(
    ("step_seconds", "margins"), [(10, [0, 1, 3]), (0, [0, 1, 3]), (2**-10, [128, 257, 515])]
)
def test_the_margin_follows_the_step_rate_and_doubles_after_a_miss(step_seconds, margins):
    progress = [Progress(step=step, step_seconds=step_seconds) for step in (49, 50)]

    assert [planning.first_step(progress, 0.125, attempt) - 53 for attempt in range(3)] == margins


def test_a_duration_rounds_up_to_whole_steps():
    spec = planning.CaptureSpec(duration_seconds=5)

    assert [spec.steps_at(seconds) for seconds in (2, 2.5, 60)] == [3, 2, 1]


def test_two_launches_of_one_name_on_different_nodes_are_not_mixed():
    first, second = (report(0, 1).rank for _ in "ab")
    second.host = "other"

    with pytest.raises(UsageError, match="h and other"):
        planning.choose_job([first, second], None)
