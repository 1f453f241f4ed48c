"""Read Nsight Systems' sqlite export, schemas of 2022 to 2026, in bounded memory.

Tables with no rows are usually missing, and columns move, so both are looked up by name.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from gpuprof_analysis import nvtx_ranges
from gpuprof_analysis.summary import Summary, Timeline, Totals, is_communication
from gpuprof_protos.errors import FormatError
from gpuprof_protos.nsys import TRIGGER_RANGE

MAGIC = b"SQLite format 3\0"

_KERNELS, _COPIES, _MEMSETS, _LAUNCHES = (
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "RUNTIME")
)
_EXPORT_TABLES = {"StringIds", "META_DATA_EXPORT", "EXPORT_META_DATA"}
_PUSH_POP, _START_END, _DOMAIN_CREATED = 59, 60, 75


class _Export:
    def __init__(self, connection: sqlite3.Connection) -> None:
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        # Sorting spills to files, so that memory does not grow with the export.
        connection.execute("pragma temp_store = file")
        self.rows = connection.execute
        self.tables = {name for (name,) in self.rows("select name from sqlite_master where type = 'table'")}
        if not self.tables & _EXPORT_TABLES:
            raise FormatError("it is a database, but not an export of Nsight Systems")
        self.device_tables = [table for table in (_KERNELS, _COPIES, _MEMSETS) if table in self.tables]

    def string(self, string_id: int) -> str:
        row = self.rows("select value from StringIds where id = ?", (string_id,)).fetchone()
        return str(row[0]) if row else "(unnamed)"

    def ranges(self, order: str = "") -> Iterator[tuple[str, int, int, int]]:
        """Closed ranges as (name, thread, start, end). Other domains than the default prefix the name."""
        if "NVTX_EVENTS" not in self.tables:
            return
        name = "coalesce(text, (select value from StringIds where id = textId), '')"
        created = f"""select coalesce(globalTid, 0) >> 24, domainId, {name} from NVTX_EVENTS
                      where eventType = {_DOMAIN_CREATED}"""
        domains = {(process, domain): f"{text}:" for process, domain, text in self.rows(created)}
        for text, domain, thread, start, end in self.rows(
            f"""select {name}, domainId, coalesce(globalTid, 0), start, end from NVTX_EVENTS
                where eventType in ({_PUSH_POP}, {_START_END}) and end >= start {order}"""
        ):
            yield domains.get((thread >> 24, domain), "") + str(text), thread, start, end


@contextlib.contextmanager
def _open(path: Path) -> Iterator[_Export]:
    try:
        with contextlib.closing(
            sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)
        ) as connection:
            yield _Export(connection)
    except (sqlite3.Error, TypeError) as error:
        raise FormatError(f"it is damaged or cut short ({error})") from error


def steps_and_kernel_count(path: Path) -> tuple[list[int], int]:
    with _open(path) as export:
        names = (name for name, *_ in export.ranges("order by start") if name.startswith("ProfilerStep#"))
        steps = [number for number in map(nvtx_ranges.step_number, names) if number is not None]
        kernels = (
            export.rows(f"select count(*) from {_KERNELS}").fetchone()[0] if _KERNELS in export.tables else 0
        )
    return steps, kernels


def summarize(path: Path) -> Summary:
    summary = Summary(str(path), "nsys")
    with _open(path) as export:
        _add_device_activity(export, summary)
        _add_steps_and_ranges(export, summary)
        if not summary.kernel_count:
            summary.why_no_kernels = _why_no_kernels(export)
    return summary


def _add_device_activity(export: _Export, summary: Summary) -> None:
    totals, timeline = Totals(), Timeline()
    communicates: dict[int | None, bool | None] = {}
    if _KERNELS in export.tables:
        by_name = f"select demangledName, count(*), sum(end - start) from {_KERNELS} group by 1"
        for name_id, count, nanoseconds in export.rows(by_name):
            name = export.string(name_id)
            totals.add_kernel(name, count, nanoseconds)
            communicates[name_id] = is_communication(name)
    totals.memcpy_ns, totals.memset_ns = (
        export.rows(f"select coalesce(sum(end - start), 0) from {table}").fetchone()[0]
        if table in export.tables
        else 0
        for table in (_COPIES, _MEMSETS)
    )
    selects = [
        f"select start, end, {'demangledName' if table == _KERNELS else 'null'} from {table}"
        for table in export.device_tables
    ]
    if selects:
        for start, end, name_id in export.rows(f"{' union all '.join(selects)} order by 1"):
            timeline.add(start, end, communicates.get(name_id))
    totals.fill(summary)
    timeline.fill(summary)


def _add_steps_and_ranges(export: _Export, summary: Summary) -> None:
    index = nvtx_ranges.StepIndex(
        (number, thread, start, end)
        for name, thread, start, end in export.ranges()
        if (number := nvtx_ranges.step_number(name)) is not None
    )
    if index and _LAUNCHES in export.tables:
        # Correlation ids repeat between processes. A call inside another shares its id: keep the first.
        export.rows(
            "create temp table launches (process, id, start, primary key (process, id)) without rowid"
        )
        export.rows(
            f"""insert or ignore into launches select globalTid >> 24, correlationId, start from {_LAUNCHES}
                where correlationId is not null and globalTid is not null"""
        )
        for table in export.device_tables:
            for launch in export.rows(
                f"""select globalPid, launches.start, work.end - work.start from {table} as work
                    cross join launches on process = globalPid >> 24 and id = correlationId"""
            ):
                index.add_launch(*launch)
    others = (
        each
        for each in export.ranges("order by 3, 4, 5 desc")
        if each[0] != TRIGGER_RANGE and nvtx_ranges.step_number(each[0]) is None
    )
    summary.ranges = nvtx_ranges.account(others, index)
    summary.steps = index.steps()
    summary.profiler_steps = len(summary.steps)


def _why_no_kernels(export: _Export) -> str:
    if "CUPTI_ACTIVITY_KIND_GRAPH_TRACE" in export.tables:
        return "its kernels ran inside CUDA graphs; record with --cuda-graph-trace=node to see them"
    if "DIAGNOSTIC_EVENT" in export.tables:
        about_cuda = """select distinct text from DIAGNOSTIC_EVENT where text like '%CUDA%'
                        and (severity > 1 or text like 'No %' or text like '% not %')
                        order by severity desc limit 2"""
        if said := [" ".join(str(text).split()) for (text,) in export.rows(about_cuda)]:
            return f"nsys says: {' '.join(said)}"
    if "TARGET_INFO_GPU" not in export.tables:
        return "it was recorded on a machine with no GPU"
    return "no kernel ran while nsys was recording, or cuda was left out of its --trace"
