"""Read delivered traces with parsers that are not ours."""

import gzip
import json
import subprocess
import sys

from tests.support import needs


def load(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return json.load(file)


def slices(trace, prefix=""):
    found = (
        event for event in trace["traceEvents"] if event["ph"] == "X" and event["name"].startswith(prefix)
    )
    return sorted(found, key=lambda event: event["ts"])


def names_by_step(trace, prefix):
    return {
        int(step["name"].partition("#")[2]): [
            event["name"]
            for event in slices(trace, prefix)
            if step["ts"] <= event["ts"] < step["ts"] + step["dur"]
        ]
        for step in slices(trace, "ProfilerStep#")
    }


def assert_holds_exactly(result, steps):
    """Scripts name a range `work k` in their own step k, which is evidence apart from our marks."""
    assert (result.state, result.error) == ("complete", None)
    assert result.last_step - result.first_step + 1 == steps
    trace = load(result.trace)
    expected = range(result.first_step, result.last_step + 1)
    assert names_by_step(trace, "work ") == {step: [f"work {step}"] for step in expected}
    assert len(slices(trace, "work ")) == steps
    assert trace["distributedInfo"]["rank"] == result.rank
    return trace


def slices_lost_in_perfetto(path):
    needs.program("node")
    kinds = ("cpu_op", "user_annotation", "python_function")
    query = f"select count(*) as n from slice where category in {kinds}"
    tool = needs.shared_file("tools/perfetto_query.py")
    output = subprocess.run([sys.executable, tool, path, query], capture_output=True, text=True, check=True)
    return sum(event["cat"] in kinds for event in slices(load(path))) - json.loads(output.stdout)[0]["n"]


def copy_without_step_marks(source, destination):
    trace = load(source)
    trace["traceEvents"] = [event for event in trace["traceEvents"] if "ProfilerStep#" not in event["name"]]
    destination.write_bytes(gzip.compress(json.dumps(trace).encode()))
    return destination
