"""Live hangs, on simulated vitals. Real jobs are in integration/daemon/."""

import itertools
import json

import pytest

from gpuprof_protos.formats.vitals import Call, Group, Standstill
from tests.support.simulated import NOW, diagnose, only_finding, report


def stalled(rank, groups, quiet=12.0, moving=False, idle=None, **more):
    stall = Standstill(NOW - (quiet if idle is None else idle), moving, ["f (t.py:1)"])
    return report(rank, 4, quiet=quiet, stall=stall, groups=groups, **more)


def waiting(rank, **more):
    return stalled(rank, [Group("0", 7, "all_reduce", 7)], **more)


@pytest.mark.parametrize(
    ("how", "condition"),
    [
        ({}, "blocked"),
        ({"silent": 12.0}, "gil"),
        ({"silent": 12.0, "process": "stopped"}, "stopped"),
        ({"silent": 12.0, "process": "hidden"}, "silent"),
        ({"silent": 12.0, "process": "dead"}, "dead"),
        ({"quiet": 400.0, "moving": True}, "busy"),
    ],
)
def test_a_hang_names_the_rank_that_did_not_arrive(how, condition):
    finding = only_finding([waiting(0), waiting(1), stalled(2, [Group("0", 6)], **how), waiting(3)])

    assert (finding.kind, finding.ranks, finding.condition) == ("hang", [2], condition)
    assert finding.collective == "all_reduce #7 of the default process group"


@pytest.mark.parametrize(
    "how",
    [{"idle": 1.0}, {"moving": True}, {"pauses": [(20, 11.0)]}, {"pauses": [(20, 11.0)], "silent": 12.0}],
)
def test_an_evaluation_or_a_familiar_pause_is_no_hang(how):
    diagnosis = diagnose([stalled(0, [Group("0", 6)], **how), *map(waiting, (1, 2, 3))])

    assert (diagnosis.verdict, diagnosis.findings) == ("too_little_data", [])


def test_a_rank_that_waits_for_the_culprit_in_another_group_is_not_blamed():
    victim = stalled(2, [Group("0", 6), Group("pair", 3, "all_gather", 3)])
    culprit = stalled(3, [Group("0", 6), Group("pair", 2)])

    assert only_finding([waiting(0), waiting(1), victim, culprit]).ranks == [3]


def test_a_waiting_rank_that_misses_a_few_heartbeats_is_not_blamed():
    stall = Standstill(NOW - 12, False, ["all_reduce (torch/distributed/distributed_c10d.py:1)"])
    held_up = report(0, 4, quiet=12, silent=4, stall=stall, groups=[Group("0", 7, "all_reduce", 7)])

    assert only_finding([held_up, waiting(1), stalled(2, [Group("0", 6)]), waiting(3)]).ranks == [2]


def test_when_all_have_arrived_no_rank_is_blamed():
    finding = only_finding([waiting(rank) for rank in range(4)])

    assert (finding.ranks, finding.cause) == ([], "communication")


def on_gpu(rank, state):
    """A rank of a hung job on GPUs, whose hosts have run ahead by different numbers of steps."""
    quiet = {"quiet": 60.0, "step": 50 + rank % 3, "on_gpu": True}
    groups = {
        "waits": [Group("0", 9, "all_reduce", 7)],
        "runs": [Group("0", 9, "all_reduce", 7, has_started=True)],
        "behind": [Group("0", 9, "all_reduce", 6)],
        "absent": [Group("0", 6)],
        "feeds": [Group("0", 9, "broadcast", 7)],
        "fed": [Group("0", 9, "broadcast", 6)],
        "elsewhere": [Group("pair", 4, "all_gather", 3), Group("0", 6)],
    }
    if state in groups:
        return stalled(rank, groups[state], **quiet)
    if state == "gil":
        return report(rank, 4, silent=60.0, groups=[Group("0")], **quiet)
    stack = ["__next__ (torch/utils/data/dataloader.py:1)" if state == "loads" else "f (t.py:1)"]
    return report(rank, 4, stall=Standstill(NOW - 60, False, stack, False), groups=[Group("0")], **quiet)


@pytest.mark.parametrize(
    ("states", "culprits"),
    [
        ("gil gil gil absent", [3]),
        ("gil gil gil loads", [3]),
        ("gil waits gil absent", [3]),
        ("waits waits gil waits", [2]),
        ("gil gil gil gil", []),
        ("gil waits gil waits", []),
        ("blind blind blind blind", []),
        ("blind loads blind blind", [1]),
        ("waits behind waits waits", [1]),
        ("runs runs waits runs", [2]),
        ("waits waits waits waits", []),
        ("feeds fed fed fed", []),
        ("waits waits waits elsewhere", []),
        ("waits waits feeds waits", [2]),
    ],
)
def test_on_gpus_a_rank_that_may_only_be_waiting_is_not_blamed(states, culprits):
    assert only_finding(list(itertools.starmap(on_gpu, enumerate(states.split())))).ranks == culprits


def test_a_host_that_waits_for_the_steps_that_it_has_queued_is_not_hung():
    reports = [waiting(rank, quiet=30.0, on_gpu=True) for rank in range(4)]
    for each in reports:
        each.rank.queued_steps = 400

    assert diagnose(reports).findings == []


def test_with_the_culprit_out_of_sight_it_waits_longer_and_blames_no_rank():
    def one_node(quiet):
        reports = [waiting(rank, quiet=quiet, step=50 + (rank > 0)) for rank in range(3)]
        for each in reports:
            each.local_size = 3
        return reports

    assert diagnose(one_node(20.0)).findings == []
    assert only_finding(one_node(60.0)).ranks == []


def test_our_own_captures_stall_does_not_make_it_more_patient():
    paused = [waiting(rank, pauses=[(20, 30.0)]) for rank in (1, 2, 3)]

    assert only_finding([stalled(0, [Group("0", 6)], captured_steps=[(8, 22)]), *paused]).ranks == [0]


def test_a_rank_that_never_started_is_named_only_if_every_node_was_seen():
    reports = [waiting(rank, step=0, quiet=60.0) for rank in (0, 2)]
    assert (only_finding(reports).ranks, only_finding(reports).condition) == ([1, 3], "missing")

    for each in reports:
        each.local_size = 2
    assert only_finding(reports).ranks == []


def test_ranks_that_have_finished_do_not_make_a_hang_of_the_last_ones_work():
    ended = [report(rank, 4, quiet=30.0, process="dead", ended=True) for rank in (1, 2, 3)]

    assert diagnose([stalled(0, [], quiet=30.0, idle=0.5), *ended]).findings == []


def without(signal, reports):
    for each in reports:
        each.rank.failed_signals[signal] = "planted"
    return reports


def test_a_hang_needs_its_own_signal_but_no_history():
    def hung():
        return [waiting(0), waiting(1), waiting(2), stalled(3, [Group("0", 6)])]

    assert only_finding(without("history", hung())).ranks == [3]
    diagnosis = diagnose(without("hangs", hung()))
    assert (diagnosis.verdict, diagnosis.findings) == ("too_little_data", [])
    assert "the hangs signal has failed in ranks 0-3" in diagnosis.notes[0]


def test_a_waiting_rank_that_cannot_be_watched_is_not_taken_for_one_that_never_started():
    reports = [waiting(rank, quiet=60.0) for rank in range(4)]
    without("hangs", reports[3:])

    assert only_finding(reports).ranks == []


def inside(rank, frame, groups=(), ranks=4, **stall):
    standstill = Standstill(NOW - 12, False, [frame, "train (t.py:9)"], **stall)
    return report(rank, ranks, quiet=12.0, stall=standstill, groups=list(groups) or [Group("0", 6)])


def receiving(rank, peer, **more):
    return inside(rank, "recv (/x/site-packages/torch/distributed/distributed_c10d.py:1)", peer=peer, **more)


def test_a_chain_of_receives_leads_past_a_rank_that_is_blocked_but_not_needed():
    finding = only_finding(
        [receiving(0, 1), receiving(1, 2), inside(2, "load (t.py:4)"), inside(3, "f (t.py:1)")]
    )

    assert (finding.ranks, str(finding.location)) == ([2], "load (t.py:4)")
    assert "rank 0: waiting in recv from rank 1, at train (t.py:9)" in finding.evidence


def test_a_wait_whose_peer_is_not_known_leads_to_the_rank_that_waits_for_nobody():
    stages = [inside(rank, "talk (t.py:2)", in_native_wait=rank != 1) for rank in range(4)]

    assert only_finding(stages).ranks == [1]


def test_no_rank_of_a_circle_is_blamed_nor_a_bystander():
    finding = only_finding([receiving(0, 1), receiving(1, 0), receiving(2, 1), inside(3, "f (t.py:1)")])

    assert (finding.ranks, finding.cause) == ([], "communication")
    assert "ranks 0-1 wait for each other" in finding.summary


def test_a_rank_whose_message_was_never_sent_is_not_blamed_for_missing_the_next_collective():
    assert only_finding([waiting(0), receiving(1, 0), waiting(2), waiting(3)]).ranks == []


def test_a_smaller_group_is_not_outvoted_by_a_larger_one():
    in_pair = stalled(0, [Group("pair", 3, "all_gather", 3), Group("0", 6)])
    went_on = stalled(1, [Group("0", 7, "all_reduce", 7), Group("pair", 2)])

    assert only_finding([in_pair, went_on, waiting(2), waiting(3)]).ranks == []


def bringing(rank, operation="all_reduce", sizes=(8,), dtype="Float", **more):
    return stalled(rank, [Group("0", 7, operation, 7, calls=(Call(7, operation, sizes, dtype),))], **more)


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({"operation": "broadcast"}, "broadcast #7 of the default process group, with 8 elements of Float"),
        ({"sizes": (3, 4)}, "with 12 elements of Float in shape [3, 4]"),
        ({"dtype": "Half"}, "with 8 elements of Half"),
    ],
)
def test_a_mismatch_gives_each_sides_operation_size_and_dtype(odd, text):
    finding = only_finding([bringing(0), bringing(1), bringing(2, **odd), bringing(3)])

    assert (finding.ranks, finding.cause, finding.reason) == ([2], "communication", "mismatch")
    assert finding.evidence[0].startswith("rank 2: ")
    assert text in finding.evidence[0]
    assert finding.evidence[1].startswith(
        "ranks 0-1,3: all_reduce #7 of the default process group, with 8 el"
    )
    tie = only_finding([bringing(0), bringing(1), bringing(2, **odd), bringing(3, **odd)])
    assert (tie.ranks, tie.reason) == ([], "mismatch")


@pytest.mark.parametrize(("operation", "sizes"), [("all_to_all", (5,)), ("all_reduce", (2, 4))])
def test_sizes_that_may_differ_are_no_mismatch(operation, sizes):
    finding = only_finding(
        [bringing(0, operation, sizes), *(bringing(rank, operation) for rank in (1, 2, 3))]
    )

    assert (finding.ranks, finding.reason) == ([], None)


def test_a_rank_that_got_through_with_less_data_is_at_fault_and_not_the_gpus_that_it_left_behind():
    calls = (Call(7, "all_reduce", (4,), "Float"), Call(8, "all_reduce", (8,), "Float"))
    ahead = stalled(3, [Group("0", 8, "all_reduce", 8, calls=calls)], on_gpu=True)

    finding = only_finding([*(bringing(rank, on_gpu=True) for rank in range(3)), ahead])

    assert (finding.ranks, finding.reason, finding.location) == ([3], "mismatch", None)


def test_the_two_backends_of_one_group_are_counted_apart():
    def both(rank, on_cpu):
        return stalled(rank, [on_cpu, Group("0", 900)], on_gpu=True)

    arrived = [both(rank, Group("0", 5, "barrier", 5, on_cpu=True)) for rank in range(3)]

    assert only_finding([*arrived, both(3, Group("0", 4, on_cpu=True))]).ranks == [3]


def test_without_a_flight_recorder_ranks_in_the_backward_pass_are_not_blamed():
    backward = "_engine_run_backward (/x/site-packages/torch/autograd/graph.py:1)"

    ranks = [inside(rank, frame, [Group("0")], 2) for rank, frame in enumerate([backward, "f (t.py:1)"])]

    assert only_finding(ranks).ranks == [1]


def test_a_dead_rank_has_no_stack_to_ask_for_and_is_not_said_to_have_lagged():
    finding = only_finding([waiting(0), report(1, 4, step=41, quiet=13.0, silent=13.0, process="dead")])

    assert (finding.ranks, finding.since_step) == ([1], 51)
    assert finding.advice.startswith("dmesg ")
    assert "was last seen at step 41, and may have gone on" in finding.evidence[-1]


@pytest.mark.parametrize("how", [{"pauses": [(20, 40.0)]}, {"moving": True}])
@pytest.mark.parametrize(("timeout", "is_hang"), [(45.0, True), (600.0, False)])
def test_patience_runs_out_before_the_collectives_timeout(how, timeout, is_hang):
    groups = [Group("0", 7, "all_reduce", 7, timeout_seconds=timeout)]
    others = [stalled(rank, groups, quiet=31.0) for rank in (1, 2, 3)]

    assert bool(diagnose([stalled(0, [Group("0", 6)], quiet=31.0, **how), *others]).findings) == is_hang


def test_the_pages_of_the_first_release_give_the_rank_and_its_line():
    reports = [waiting(0), waiting(1), waiting(2), stalled(3, [Group("0", 6)])]
    released = {"name", "queued", "waiting_in", "waiting_number", "progress_at", "moving", "stack"}
    for each in reports:
        vitals = json.loads(each.vitals_json)
        for part in [*vitals["groups"], vitals["stall"]]:
            for key in part.keys() - released:
                del part[key]
        each.vitals_json = json.dumps(vitals).encode()

    finding = only_finding(reports)

    assert (finding.ranks, str(finding.location)) == ([3], "f (t.py:1)")
