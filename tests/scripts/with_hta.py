"""`with_hta.py load|analyse DIRECTORY` prints what HolisticTraceAnalysis finds there, as JSON."""

import json
import sys

from hta.trace_analysis import TraceAnalysis

if __name__ == "__main__":
    analysis = TraceAnalysis(trace_dir=sys.argv[2])
    if sys.argv[1] == "analyse":
        analysis.get_temporal_breakdown(visualize=False)
        analysis.get_comm_comp_overlap(visualize=False)
        analysis.get_gpu_kernel_breakdown(visualize=False)
    events = {int(rank): len(frame) for rank, frame in analysis.t.get_all_traces().items()}
    print(json.dumps({"events": events, "steps": list(map(int, analysis.get_profiler_steps()))}))
