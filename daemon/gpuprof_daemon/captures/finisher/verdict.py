"""Judge a rank by its trace, and a capture by its ranks."""

from gpuprof_daemon.captures.finisher.trace_job import FinishedTrace
from gpuprof_protos.formats.manifest import COMPLETE, FAILED, MAX_STEPS, TRUNCATED, Manifest, RankResult
from gpuprof_protos.formats.outcome import Outcome
from gpuprof_protos.text.ranks import by_remark, name_ranks
from gpuprof_protos.text.units import format_seconds

_UNNAMED = (
    "some collectives have no name, group or size, because torch's flight recorder is off or holds less "
    "than a step; leave out --light"
)


def judge_trace(result: RankResult, outcome: Outcome, finished: FinishedTrace) -> None:
    """Give a rank its final state. A trace that fails a check is kept, since it may still be of use."""
    facts, report, steps = finished.facts, finished.report, finished.facts.steps
    for kind in ("trace", "report", "nccl_trace", "summary"):
        if file := getattr(finished, kind):
            vars(result).update({kind: file.name, f"{kind}_bytes": file.size, f"{kind}_sha256": file.sha256})
    result.unnamed_collectives, result.warning = facts.unnamed_collectives, outcome.warning or None
    result.nccl_error, result.summary_error = finished.nccl_error, finished.summary_error
    # An NVTX range opens before its step, so a window that ends early has one for a step that did not.
    if report and outcome.error and not outcome.process_died:
        steps = steps[: outcome.steps_recorded]
    result.steps_recorded, result.kernel_count = len(steps), facts.kernel_count
    result.first_step, result.last_step = (steps[0], steps[-1]) if steps else (None, None)
    if facts.rank != result.rank:
        result.state, result.error = FAILED, f"the trace's distributedInfo gives rank {facts.rank}"
    elif not outcome.process_died and not _bears_out(steps, outcome, are_numbers_guessed=bool(report)):
        result.state = FAILED
        result.error = f"the trace marks {len(steps)} steps, but the rank recorded {outcome.steps_recorded}"
    elif outcome.uses_gpu and steps and not facts.kernel_count:
        result.state = FAILED
        result.error = (
            "it uses a GPU but the trace has no kernels; CUPTI may be missing, or held by another tool"
        )
    else:
        _judge_length(result, outcome)


def _bears_out(steps: list[int], outcome: Outcome, *, are_numbers_guessed: bool) -> bool:
    """An NVTX range gets its number before its step, which is off where the job's numbers jump."""
    # An exception can end a window after the rank has made a mark, and before it has counted it.
    if outcome.error and len(steps) == outcome.steps_recorded + 1:
        steps = steps[:-1]
    ends = (steps[0], steps[-1]) if steps else (None, None)
    return len(steps) == outcome.steps_recorded and (
        are_numbers_guessed or ends == (outcome.first_step, outcome.last_step)
    )


def judge_without_trace(result: RankResult, outcome: Outcome) -> None:
    """Give a rank its final state from its own report, since the user's profiler leaves no file to check."""
    result.steps_recorded = outcome.steps_recorded
    result.first_step, result.last_step = outcome.first_step, outcome.last_step
    _judge_length(result, outcome)


def _judge_length(result: RankResult, outcome: Outcome) -> None:
    error, until_exit = outcome.error, result.steps == MAX_STEPS
    if (not error and result.steps_recorded == result.steps) or (
        until_exit and outcome.job_ended and result.steps_recorded
    ):
        result.state = COMPLETE
    else:
        asked = "" if until_exit else f" of {result.steps}"
        result.state, result.error = TRUNCATED, f"stopped after {result.steps_recorded}{asked} steps: {error}"


def add_warnings(manifest: Manifest) -> None:
    marked = [result for result in manifest.ranks if result.usable and result.first_step is not None]
    if manifest.aligned and len({result.first_step for result in marked}) > 1:
        manifest.aligned = False
        manifest.warnings.append("the ranks began at different steps, although they were given the same one")
    if moved := [result for result in marked if result.planned_first_step not in (None, result.first_step)]:
        manifest.warnings.append(
            f"rank {moved[0].rank} began at step {moved[0].first_step}, not {moved[0].planned_first_step}: "
            "the job's step numbers jumped, or an earlier window was still closing"
        )
    if manifest.aligned and len({result.last_step for result in marked}) > 1:
        total = format_seconds(sum(result.stall_seconds or 0 for result in marked))
        manifest.warnings.append(
            f"the ranks stopped at different steps, so their stalls add up, to at most {total}"
        )
    manifest.warnings += by_remark((result.rank, gap) for result in manifest.ranks for gap in _gaps(result))
    if slow := [result for result in manifest.ranks if result.recovered is False]:
        worst = max(
            slow, key=lambda result: (result.step_seconds_after or 0) / (result.step_seconds_before or 1)
        )
        after, before = (
            format_seconds(value or 0) for value in (worst.step_seconds_after, worst.step_seconds_before)
        )
        stays_attached = (
            worst.kernel_count and manifest.backend == "torch" and not manifest.options.cupti_teardown
        )
        manifest.warnings.append(
            f"the job did not recover on {name_ranks(result.rank for result in slow)}: "
            f"steps took {after} after the window and {before} before it"
            + ("; CUPTI stays attached unless a capture is given --cupti-teardown" if stays_attached else "")
        )


def _gaps(result: RankResult) -> list[str | None]:
    unnamed = _UNNAMED if result.unnamed_collectives else None
    return [result.warning, result.nccl_error, result.summary_error, unnamed]
