"""Always-on phases leave the job as it was, and see how it is laid out."""

import pytest

from gpuprof_daemon.diagnosis.job import by_job
from gpuprof_daemon.diagnosis.ledgers import ledger_of
from gpuprof_daemon.diagnosis.state import Captured
from gpuprof_daemon.ranks.vitals_reader import read_vitals
from gpuprof_protos.v1.node_pb2 import RanksRequest
from tests.support.machine import wait_until


@pytest.mark.slow
def test_they_change_no_result_and_add_no_graph_break_or_recompilation(machine):
    on, off = (machine.launch("phases_and_compilers.py", GPUPROF_PHASES=word) for word in ("1", "0"))

    assert (on.code, off.code) == (0, 0), on.stderr
    assert "gpuprof" not in on.stderr
    (*our_counts, our_result), (*plain_counts, plain_result) = on.stdout.split(), off.stdout.split()
    assert our_result == plain_result
    assert all(int(ours) <= int(plain) for ours, plain in zip(our_counts, plain_counts, strict=True))


def test_timing_collections_does_not_swallow_what_a_signal_handler_raises(machine):
    assert machine.launch("signal_in_collection.py").code == 42


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "receives_all_first"), [("ScheduleGPipe", True), ("Schedule1F1B", False)]
)
def test_a_pipelines_last_stage_tells_its_schedule(machine, schedule, receives_all_first):
    machine.launch("pipeline_stages.py", schedule)
    machine.wait_for_ranks(2, step=15)

    def last_stage():
        (ranks,) = by_job(read_vitals([machine.runtime_dir], RanksRequest()).ranks).values()
        ledger = ledger_of(max(ranks, key=lambda each: each.rank), Captured([]))
        return len(ledger.steps) > 0 and ledger

    notes = wait_until(last_stage).notes

    assert (notes.upstream, notes.receives_all_first) == (0, receives_all_first)
