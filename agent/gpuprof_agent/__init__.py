"""The part of gpuprof that lives in a rank.

import gpuprof_agent

gpuprof_agent.start()           # instead of `gpuprof-ctl run`
gpuprof_agent.step()            # optional: say where a step ends
with gpuprof_agent.range("x"):  # optional: name a part of a step
    ...
"""

# Every Python process of a job imports this file, so it loads nothing until it is used: not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprof_agent.api import start, step
    from gpuprof_agent.ranges import Range as range
else:

    def __getattr__(name: str) -> object:
        if name in ("start", "step"):
            from gpuprof_agent import api

            globals()[name] = getattr(api, name)
        elif name == "range":
            from gpuprof_agent.ranges import Range

            globals()[name] = Range
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]


__all__ = ["range", "start", "step"]
