"""Records in the shape that NCCL's process group writes them, which takes GPUs. gloo's are tested live."""

from gpuprof_agent import collectives, torch_private
from gpuprof_protos.vitals import Group


def entry(name, number, *, retired, p2p=0):
    numbers = {"process_group": ("0", "default_pg"), "collective_seq_id": number, "p2p_seq_id": p2p}
    return numbers | {"profiling_name": f"nccl:{name}", "retired": retired, "state": "scheduled"}


def test_a_rank_is_not_said_to_wait_in_the_members_of_a_batch_that_has_ended(monkeypatch):
    entries = [entry("send 0->1", 4, retired=False, p2p=1), entry("coalesced", 4, retired=True, p2p=1)]
    monkeypatch.setattr(torch_private, "flight_records", lambda **_: {"nccl": {"entries": entries}})

    assert collectives.positions() == [Group("0", 4)]
    entries += [entry("all_reduce", 5, retired=False, p2p=1), entry("broadcast", 6, retired=False, p2p=1)]
    assert collectives.positions() == [Group("0", 6, "all_reduce", 5)]
