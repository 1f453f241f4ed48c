"""The table of `top`, on simulated vitals."""

import random

import pytest

from gpuprof_client.views.top_view import lay_out
from gpuprof_daemon.diagnosis.job import by_job
from gpuprof_daemon.diagnosis.overview import overview_of
from tests.support.simulated import diagnose, simulate


@pytest.mark.parametrize("width", [20, 40, 80, 200])
def test_top_fits_any_terminal_and_keeps_the_suspect(width):
    suspect = random.Random(width).randrange(40)
    reports = simulate(40, 120, lambda rank, _: {"input": 0.05 * (rank == suspect)})
    reports[0].rank.host = "\x1b[2J"

    lines = [
        text for text, _ in lay_out([overview_of(by_job(reports)["j"], diagnose(reports))], [], width, 24)
    ]

    assert len(lines) <= 24
    assert all(len(line) <= width and line.isprintable() for line in lines)
    assert any(line.split()[0] == f"*{suspect}" for line in lines)
