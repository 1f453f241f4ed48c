"""Histories of ranks that never ran, written by the agent's own code."""

from dataclasses import replace

from gpuprof_agent.black_box.history_file import HistoryFile
from gpuprof_agent.telemetry.page_writer import PageWriter
from gpuprof_protos.formats import history, page
from gpuprof_protos.formats.fate import LastWord, Leaving

END = 1_800_000_000.0
SHARES = (0.1, 0.3, 0.4, 0.1, 0.1, 0.0, 0.0)
IDENTITY = page.Identity("j", "launch", 0, 0, 1, True, "node", 100, 0.0, "/data", "2.13", "1")
_FINE_SECONDS = 3 * 3600


def write_history(folder, *, seconds=100, pace=lambda at: 0.25, word=Leaving.FINISHED, end=END, **identity):
    """A rank that lived for `seconds`. `pace` gives its step time at so many seconds before its end.

    Long ago it is given a heartbeat a minute, which is all that would be left of that time.
    """
    about = replace(IDENTITY, started_at=end - seconds, **identity)
    about = replace(about, pid=100 + about.rank)
    token = f"{about.attempt:02x}{about.rank:04x}{int(end) % 2**24:06x}"
    folder.mkdir(parents=True, exist_ok=True)
    file, writer = (
        HistoryFile(folder / f"{token}.history", history.About("", "", "")),
        PageWriter(folder, token),
    )
    writer.write_identity(about)
    moments = [*range(seconds, _FINE_SECONDS, -60), *range(min(seconds, _FINE_SECONDS), -1, -1)]
    step, ended_at = 0, end - seconds
    for before_end in moments:
        at, length = end - before_end, pace(before_end)
        count = int((at - ended_at) / length)
        new = range(1, count + 1) if before_end <= _FINE_SECONDS else ()
        steps = b"".join(history.STEP.pack(ended_at + each * length, step + each, length) for each in new)
        step, ended_at = step + count, ended_at + count * length
        total = ended_at - about.started_at
        memory = (2**30 + step * 1024, 0, 0)
        file.add(
            steps,
            history.READING.pack(at, step, step, total, 0, *memory, *(total * each for each in SHARES)),
            at,
        )
        if before_end < 2:
            _beat(file, writer, at, step, ended_at, length)
    if word:
        file.write_section(
            history.LAST_WORD, word if isinstance(word, LastWord) else LastWord(word, end, step)
        )
    file.close()
    return folder / f"{token}.history"


def _beat(file, writer, at, step, ended_at, length):
    writer.write(page.Draft(page.Stats(step_seconds=length)))
    counters = writer.counters
    counters[page.BOUNDARIES], counters[page.WALL_OFFSET_NS] = step, 0
    counters[page.LAST_STEP_NS], counters[page.HEARTBEAT_NS] = round(ended_at * 1e9), round(at * 1e9)
    contents = writer.contents()
    glimpses = [(at, step + 1, "train (/job/train.py:7)")]
    beat = history.Beat(
        at, len(contents), history.page_checksum(contents), file.full_blocks, glimpses, [11, 15], 0
    )
    file.write_beat(beat, contents)
