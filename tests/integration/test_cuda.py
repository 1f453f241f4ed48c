"""The CUDA paths: against a stand-in at torch's boundary, and on real GPUs where there are any."""

import pytest

from gpuprof_client import CaptureOptions, GpuprofError
from tests.support import needs, traces
from tests.support.machine import wait_until
from tests.support.reference import assert_unharmed

TEARDOWN = CaptureOptions(cupti_teardown=True)


def test_a_rank_that_uses_a_gpu_is_not_complete_without_kernels(machine, client):
    daemon = machine.daemon()
    job = machine.train("pretend_gpu.py")

    (result,) = client.capture(steps=2).ranks

    assert (result.state, result.kernel_count) == ("failed", 0)
    assert "no kernels" in result.error
    assert job.stdout == "synchronize 1;\nstop with TEARDOWN_CUPTI=None;\n"
    wait_until(lambda: daemon.samples("gpuprof_rank_info", UUID="GPU-0000-1"))
    assert daemon.value("gpuprof_gpu_memory_allocated_bytes", UUID="GPU-0000-1") == 1000
    assert daemon.value("gpuprof_gpu_memory_reserved_bytes", UUID="GPU-0000-1") == 4000
    machine.tell("overflow")
    assert client.capture(steps=5).ranks[0].steps_recorded == 1
    assert_unharmed(machine, job)


def test_teardown_is_a_choice_and_is_refused_with_cuda_graphs(machine, client):
    job = machine.train("pretend_gpu.py")
    machine.tell("graphs")
    assert "leave out --cupti-teardown" in client.capture(steps=1, options=TEARDOWN).ranks[0].error
    assert job.stdout == ""

    (machine.home / "graphs").unlink()
    client.capture(steps=1, options=TEARDOWN)
    assert "stop with TEARDOWN_CUPTI=1;" in job.stdout

    machine.tell("graphs")
    assert "was torn down" in client.capture(steps=1).ranks[0].error
    assert_unharmed(machine, job)
    assert "at the end TEARDOWN_CUPTI=None;" in job.stdout


def test_torch_is_refused_on_a_gpu_rank_under_nsys(machine, client):
    machine.train("pretend_gpu.py", NSYS_PROFILING_SESSION_ID="1")

    machine.wait_for(lambda: machine.ranks()[0].stats.gpus, "the GPU to be published")

    with pytest.raises(GpuprofError, match="--backend cuda"):
        client.capture(steps=1, options=CaptureOptions(backend="torch"))


def test_cuda_profiler_calls_come_in_order_and_their_errors_are_reported(machine, client):
    job = machine.train("pretend_gpu.py", CUDA_INJECTION64_PATH="libcuinj64.so")
    cuda = CaptureOptions(backend="cuda")

    capture = client.capture(steps=2, options=cuda)

    (result,) = capture.ranks
    first, last = f"ProfilerStep#{result.first_step}", f"ProfilerStep#{result.last_step}"
    assert (result.state, result.trace, result.last_step - result.first_step) == ("complete", None, 1)
    assert "has not seen or checked" in capture.warnings[0]
    assert job.stdout.split(";\n")[:-1] == [
        "cudaProfilerStart",
        *(f"begin {first}", f"end {first}", f"begin {last}", f"end {last}"),
        "synchronize 1",
        "cudaProfilerStop",
    ]
    for call in ("cudaProfilerStop", "cudaProfilerStart"):
        machine.tell(f"{call} fails")
        (result,) = client.capture(steps=1, options=cuda).ranks
        assert (result.state, result.error) == ("failed", f"{call} failed with error 35: old driver")
    assert job.stdout.count("cudaProfilerStop") == 2
    assert_unharmed(machine, job)


def gpu_count():
    import torch

    return min(torch.cuda.device_count(), 2)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [CaptureOptions(), CaptureOptions(light=True), TEARDOWN])
def test_real_kernels_are_recorded_again_and_again(machine, client, options):
    machine.train("on_gpu.py", ranks=gpu_count())

    for _ in range(3):
        for result in client.capture(steps=15, options=options).ranks:
            trace = traces.load(result.trace)
            assert (result.state, result.error) == ("complete", None)
            assert len(traces.slices(trace, "ProfilerStep#")) == 15
            assert (
                result.kernel_count == sum(event["cat"] == "kernel" for event in traces.slices(trace)) >= 15
            )

    machine.wait_for_more_steps()


@pytest.mark.gpu
def test_real_gpu_memory_and_uuid_are_exported(machine):
    daemon = machine.daemon()
    machine.train("on_gpu.py", ranks=1)

    (sample,) = wait_until(lambda: daemon.samples("gpuprof_gpu_memory_allocated_bytes"))

    assert sample.value >= 512 * 512 * 4
    listed = machine.spawn("nvidia-smi", "-L")
    assert listed.code == 0
    assert sample.labels["UUID"] in listed.stdout


@pytest.mark.gpu
def test_a_real_cuda_graph_refuses_teardown_but_can_be_captured(machine, client):
    job = machine.train("on_gpu.py", "graph", ranks=1)

    assert "CUDA graphs" in client.capture(steps=2, options=TEARDOWN).ranks[0].error
    assert [client.capture(steps=2).state for _ in range(2)] == ["complete"] * 2

    machine.tell("stop")
    assert job.code == 0


@pytest.mark.gpu
def test_a_real_gpu_job_that_ends_in_the_window_exits_normally(machine, client):
    job = machine.train("on_gpu.py", ranks=1)
    capture = client.capture(steps=10**5, wait=False)
    machine.wait_for(lambda: client.get(capture.capture_id).ranks[0].steps_recorded > 2, "a window")

    machine.tell("stop")

    assert job.code == 0
    assert client.wait(capture.capture_id).ranks[0].state == "truncated"


@pytest.mark.gpu
def test_real_cuda_profiler_windows_under_nsys(machine, client):
    needs.program("nsys")
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "INIT_METHOD": f"file://{machine.home}/store"}
    job = machine.train("on_gpu.py", run=["--nsys"], **alone)

    for _ in range(2):
        capture = client.capture(steps=5)
        assert (capture.backend, capture.state) == ("cuda", "complete")
        (summary,) = machine.ctl("report", capture.directory, "--json").json["ranks"]
        assert [step["gpu_us"] > 0 for step in summary["steps"]] == [True] * 5

    machine.tell("stop")
    assert job.code == 0


@pytest.mark.gpu
def test_bench_counts_only_real_kernels_between_the_profiler_calls(machine):
    needs.program("nsys")
    script = "import torch; x = torch.ones(9).cuda(); x.sin(); p = torch.cuda.profiler; p.start(); x.cos(); "
    script += "torch.cuda.synchronize(); p.stop()"

    timing = machine.ctl(
        "bench", "--between-calls", "--json", "--", machine.bin / "python", "-c", script
    ).json

    assert timing["profile"]["kernel_count"] == 1
    assert timing["gpu_time_us"] > 0
