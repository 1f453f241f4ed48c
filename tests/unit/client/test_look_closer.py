"""Why `diagnose --capture` sometimes takes none."""

import pytest

from gpuprof_client.commands.diagnose import _look_closer
from tests.support.simulated import diagnose, simulate


@pytest.mark.parametrize(
    ("seconds", "why"),
    [(5, "the slow steps are too far apart for one"), (0, "none would add to this answer")],
)
def test_it_says_why_it_took_no_capture(seconds, why):
    diagnosis = diagnose(
        simulate(2, 700, lambda rank, step: {"input": seconds * (rank == 1 and step % 150 == 0)}, scale=3)
    )

    assert _look_closer(None, diagnosis) is None
    assert diagnosis.notes[-1] == f"no capture was taken, since {why}"
