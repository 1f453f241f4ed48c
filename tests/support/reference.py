"""What the test job computes when there is no agent at all."""

import functools
import re
import sys

from tests.support.machine import SCRIPTS


@functools.cache
def _undisturbed():
    sys.path.insert(0, str(SCRIPTS))
    import toy

    return toy.Toy(), {}


def result_after(steps):
    toy, results = _undisturbed()
    while toy.steps < steps:
        toy.step()
        results[toy.steps] = toy.result()
    return results[steps]


def assert_unharmed(machine, job, code=0):
    """The job ends as it should, with bit-identical loss and weights, and without a word from the agent."""
    machine.tell("stop")
    assert job.code == code, job.stderr[-3000:]
    assert_same_result(job)
    assert "gpuprof:" not in job.stderr
    assert "gpuprof_agent" not in job.stderr or code


def assert_same_result(job):
    results = re.findall(r"ended after (\d+) steps with (\S+?);", job.stdout)
    assert results
    for steps, result in results:
        assert result == result_after(int(steps))
