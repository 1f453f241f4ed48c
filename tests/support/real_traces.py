"""Real GPU traces, their right answers, and the slow reference that gave those."""

import functools
import gzip
import importlib.util
import json
import sys
from dataclasses import asdict

from tests.support import needs


def jobs():
    return json.loads(needs.shared_file("data/traces/expected.json").read_text())["jobs"]


def folder(job):
    return needs.shared_file(f"data/traces/{job}")


def files(job):
    return sorted(folder(job).glob("*.gz"))


def text(job):
    return gzip.decompress(files(job)[0].read_bytes())


@functools.cache
def reference():
    spec = importlib.util.spec_from_file_location("reference", needs.shared_file("tools/trace_reference.py"))
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def assert_figures(figures, expected):
    found = asdict(figures) | {"top_kernels": list(map(asdict, figures.top_kernels[:3]))}
    assert {key: found[key] for key in expected} == expected, (found, expected)
