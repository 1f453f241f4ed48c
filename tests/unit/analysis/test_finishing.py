"""From a rank's export to a checked trace."""

import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_analysis.finishing.finish import TraceFacts, finish_trace
from gpuprof_daemon.captures.finisher.trace_job import FinishedTrace, StoredFile
from gpuprof_daemon.captures.finisher.verdict import judge_trace
from gpuprof_protos.errors import FormatError
from gpuprof_protos.formats.manifest import RankResult
from gpuprof_protos.formats.outcome import Outcome
from tests.support import needs, traces
from tests.support.machine import ROOT


def event(name, ts, dur=2, args=b"{}", category=b"user_annotation"):
    return (
        b'\n  {\n    "ph": "X",\n    "cat": "%b",\n    "name": "%b",\n'
        b'    "pid": 1,\n    "tid": 1,\n    "ts": %d,\n    "dur": %d\n    ,\n    "args": %b\n  }'
        % (category, name, ts, dur, args)
    )


def export(*events):
    marks = [event(b"gpuprof::boundary#%d" % step, 100 * step) for step in (2, 1, 3)]
    return b'{"distributedInfo": {"rank": 5},\n"traceEvents": [%b\n  ],"traceName": "/a"b" }' % b",".join(
        [*events, *marks]
    )


def finish(raw, chunk_bytes=1 << 20):
    out = io.BytesIO()
    facts = finish_trace(io.BytesIO(raw), out, chunk_bytes)
    return facts, json.loads(gzip.decompress(out.getvalue()).decode())


@given(st.text('a"\\,: {}[]\t\x01é', max_size=12), st.integers(1, 400))
def test_any_name_survives_any_chunking(name, chunk_bytes):
    facts, trace = finish(export(event(b"first", 110), event(f'<"{name}>'.encode(), 210)), chunk_bytes)

    assert (facts.rank, facts.steps) == (5, [2, 3])
    assert traces.names_by_step(trace, "<") == {2: [], 3: [f'<"{name}>']}
    assert traces.slices(trace, "gpuprof") == []


@pytest.mark.parametrize(
    "name",
    [
        '{"name": "x", "pid": 1}',
        '<{"a": "b", "pid": 1, "args": {"c": "d", "pid": 2}}',
        '<"}, {"',
        '<"}, {"a": "',
        '<"\0\n  {"',
    ],
)
@pytest.mark.parametrize("chunk_bytes", [100, 1 << 20])
def test_a_name_that_looks_like_an_event_is_kept(name, chunk_bytes):
    _, trace = finish(export(event(name.encode(), 110)), chunk_bytes)

    assert [each["name"] for each in traces.slices(trace, name[:2])] == [name]


def test_invalid_utf8_and_unescaped_arguments_keep_their_events():
    _, trace = finish(export(event(b"caf\xe9", 110), event(b"op", 120, args=b'{"text": "say "hi""}')))

    assert len(traces.slices(trace, "caf\ufffd")) == 1
    assert traces.slices(trace, "op")[0]["args"] == {"text": 'say "hi"'}


@pytest.mark.parametrize("name", [b"op", b'a"b', b'{"name": "x", "pid": 1}'])
@pytest.mark.parametrize(
    "args",
    [b'{"a": N/A}', b'{"a": inf, "b": NaN}', b'{"a": [1, 2}', b'{"a": , "b"}', b'{"a": "x"y", "pid": 1}'],
)
def test_no_arguments_cost_an_event_its_name_or_its_neighbours(name, args):
    _, trace = finish(export(event(b"first", 105), event(name, 110, args=args), event(b"last", 120)))

    assert [each["name"] for each in trace["traceEvents"][:3]] == ["first", name.decode(), "last"]
    assert trace["traceEvents"][1]["args"]


def test_arguments_that_make_no_sense_are_kept_as_text():
    _, trace = finish(export(event(b"op", 120, args=b'{"a": [1, 2}')))

    assert traces.slices(trace, "op")[0]["args"] == {"unparsed": '{"a": [1, 2}'}


@pytest.mark.parametrize("time", [b'"ts": ', b'"ts": "soon"'])
def test_an_export_is_refused_rather_than_stored_without_an_event(time):
    with pytest.raises(FormatError, match="an event is malformed"):
        finish(export(event(b"op", 120).replace(b'"ts": 120', time)))


def test_an_event_may_be_longer_than_a_report_allows():
    assert finish(export(event(b"k" * (17 << 20), 120, category=b"kernel")))[0].kernel_count == 1


def correlated(category, number, ts):
    return event(b"%b %d" % (category, number), ts, args=b'{"correlation": %d}' % number, category=category)


@given(st.permutations(range(5)), st.integers(1, 900))
def test_work_launched_before_the_window_is_left_out_in_whatever_order_it_comes(order, chunk_bytes):
    events = [correlated(b"kernel", number, 100 + 10 * number) for number in (4, 5, 6)]
    events += [correlated(b"cuda_runtime", number, 100 + number) for number in (5, 6)]

    facts, trace = finish(export(*(events[index] for index in order)), chunk_bytes)

    assert [each["name"] for each in traces.slices(trace, "kernel")] == ["kernel 5", "kernel 6"]
    assert (facts.kernel_count, trace["gpuprofEarlierWorkEndNanoseconds"]) == (2, 142_000)


def test_kernels_stay_where_no_launch_was_traced():
    assert finish(export(correlated(b"kernel", 4, 140)))[0].kernel_count == 1


@pytest.mark.parametrize(("duration", "own_track"), [(50, False), (150, True)])
def test_marks_leave_the_training_thread_only_when_a_slice_crosses_them(duration, own_track):
    _, trace = finish(export(event(b"range", 110, duration)))

    assert [mark["tid"] != 1 for mark in traces.slices(trace, "ProfilerStep#")] == [own_track] * 2


@given(st.integers(0, len(export()) - 1))
def test_an_export_that_is_cut_short_is_refused(length):
    with pytest.raises(FormatError):
        finish(export()[:length], 64)


@pytest.mark.parametrize("job", ["alexnet-a100-sync", "minitoy-mi250", "ns-epoch-v100"])
def test_real_gpu_exports_keep_every_event_and_their_kernels_are_counted(job):
    expected = json.loads(needs.shared_file("data/traces/expected.json").read_text())["jobs"][job]["ranks"][0]
    (path,) = needs.shared_file(f"data/traces/{job}").iterdir()
    raw = gzip.decompress(path.read_bytes())

    facts, trace = finish(raw, 100_000)

    assert facts.kernel_count == expected["reference"]["kernel_count"] > 0
    events = json.loads(raw.replace(b"ProfilerStep#", b"ScriptStep#"))["traceEvents"]
    assert sorted(map(repr, trace["traceEvents"])) == sorted(map(repr, events))


@pytest.mark.parametrize(
    ("facts", "uses_gpu", "state", "reason"),
    [
        (TraceFacts(5, [2, 3], 9), True, "complete", ""),
        (TraceFacts(5, [2, 3], 0), False, "complete", ""),
        (TraceFacts(5, [2, 3], 0), True, "failed", "no kernels"),
        (TraceFacts(None, [2, 3], 0), False, "failed", "distributedInfo"),
        (TraceFacts(5, [2], 0), False, "failed", "marks 1 steps"),
        (TraceFacts(5, [3, 4], 0), False, "failed", "marks"),
        (TraceFacts(5, [2, 3, 4], 0), False, "failed", "marks 3 steps"),
    ],
)
def test_complete_means_that_the_file_bears_the_rank_out(facts, uses_gpu, state, reason):
    result = RankResult(5, "host", steps=2)
    outcome = Outcome("id", 1, has_trace=True, steps_recorded=2, first_step=2, last_step=3, uses_gpu=uses_gpu)

    judge_trace(result, outcome, FinishedTrace(facts, StoredFile("trace", 1, "")))

    assert result.state == state
    assert reason in (result.error or "")


def test_version_1_notes_of_a_light_window_become_phases_and_arguments():
    raw = (ROOT / "tests/fixtures/light-export-v1.json").read_bytes()

    facts, trace = finish(raw)

    (kernel,) = traces.slices(trace, "ncclDevKernel")
    wanted = {
        "Collective name": "allreduce",
        "In msg nelems": 272,
        "Group size": 2,
        "Process Group Name": "0",
    }
    assert wanted.items() <= kernel["args"].items()
    assert [each["name"] for each in traces.slices(trace, "gpuprof.")] == [
        "gpuprof.forward",
        "gpuprof.backward",
    ]
    assert (trace["gpuprofLight"], facts.unnamed_collectives) == ({"version": 1}, 0)
    base = b'"baseTimeNanoseconds": 1798000000000000000'
    as_torch_2_4_writes = raw.replace(base + b",", b"").replace(b"\n  ]", b"\n  ]," + base)
    assert finish(as_torch_2_4_writes)[1] == trace
    with pytest.raises(FormatError, match="newer gpuprof"):
        finish(raw.replace(b'"version": 1', b'"version": 2'))


def test_version_1_notes_of_collections_become_ranges():
    raw = (ROOT / "tests/fixtures/gc-export-v1.json").read_bytes()

    _, trace = finish(raw)

    (collection,) = traces.slices(trace, "garbage collection")
    assert (collection["pid"], collection["ts"], round(collection["dur"])) == (7, 1200, 500)
    assert trace["gpuprofCollections"] == {"version": 1}
    with pytest.raises(FormatError, match="newer gpuprof"):
        finish(raw.replace(b'"version": 1', b'"version": 2'))
