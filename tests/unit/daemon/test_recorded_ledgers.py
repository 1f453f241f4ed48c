"""Version 1 ledgers of real jobs, as the accuracy benchmark recorded them."""

import gzip

import pytest

from gpuprof_daemon.diagnosis import job
from gpuprof_protos.v1.node_pb2 import VitalsResponse
from tests.support.machine import ROOT


def replay(name):
    data = gzip.decompress((ROOT / "tests" / "fixtures" / "ledgers-v1" / f"{name}.pb.gz").read_bytes())
    (ranks,) = job.by_job(VitalsResponse.FromString(data).ranks).values()
    return job.diagnose(ranks)


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "reason", "function"),
    [
        ("mesh-machine", "straggler", [0], "slower_machine", None),
        ("accumulation-more_work", "straggler", [1], "more_work", None),
        ("pipeline-stage", "straggler", [0], "pipeline_stage", None),
        ("fsdp2-spike", "spike", [1], None, "download_shard"),
        ("lightning-input", "straggler", [1], None, "decode_samples"),
    ],
)
def test_the_planted_fault_is_named(name, kind, ranks, reason, function):
    (finding,) = replay(name).findings

    assert (finding.kind, finding.ranks, finding.reason) == (kind, ranks, reason)
    assert function is None or finding.location.function == function


@pytest.mark.parametrize(
    ("name", "rank"), [("mesh-machine-early", 1), ("pipeline-machine-early", 3), ("pipeline-stage-early", 2)]
)
def test_a_fault_of_a_dozen_steps_is_not_judged_yet_but_its_rank_is_mentioned(name, rank):
    diagnosis = replay(name)

    assert (diagnosis.verdict, diagnosis.findings) == ("too_little_data", [])
    assert diagnosis.notes[0].startswith(f"rank {rank} is late on the last few steps")


def test_a_healthy_trainer_with_evaluations_is_healthy():
    diagnosis = replay("trainer-none")

    assert (diagnosis.verdict, diagnosis.findings) == ("healthy", [])
    assert diagnosis.pause_shares["evaluation"] > 0
