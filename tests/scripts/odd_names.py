"""Names that torch writes into its trace without escaping."""

import toy
from torch.profiler import record_function


def name_ranges(_):
    for name in ('say "hi"', '", "pid', '"}', "ProfilerStep#1"):
        with record_function(name):
            pass


toy.train(after_step=name_ranges)
