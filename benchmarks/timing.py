import statistics
import subprocess
import time
from collections.abc import Sequence


def run_timed(command: Sequence[object], environment: dict[str, str] | None = None) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), env=environment, check=True, capture_output=True, text=True
    )
    return time.perf_counter() - began, done.stdout


def medians_in_turns(*runs: tuple[Sequence[object], dict[str, str] | None], rounds: int) -> list[float]:
    seconds = [[run_timed(*run)[0] for run in runs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*seconds, strict=True)]
