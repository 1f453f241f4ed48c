"""`with_hta.py load|analyse DIRECTORY` prints what HolisticTraceAnalysis finds there, as JSON."""

import json
import sys
from pathlib import Path

from hta.trace_analysis import TraceAnalysis

if __name__ == "__main__":
    # Left to itself, it takes every .json and .gz in a folder for a trace, a manifest too.
    traces = Path(sys.argv[2]).glob("rank-*.pt.trace.json.gz")
    by_rank = {int(path.name.partition(".")[0].removeprefix("rank-")): str(path) for path in traces}
    analysis = TraceAnalysis(by_rank or None, trace_dir=sys.argv[2])
    if sys.argv[1] == "analyse":
        analysis.get_temporal_breakdown(visualize=False)
        analysis.get_comm_comp_overlap(visualize=False)
        analysis.get_gpu_kernel_breakdown(visualize=False)
    events = {int(rank): len(frame) for rank, frame in analysis.t.get_all_traces().items()}
    print(json.dumps({"events": events, "steps": list(map(int, analysis.get_profiler_steps()))}))
