from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from gpuprof_client.api.client import Client
from gpuprof_client.commands.node_options import check_pids, from_option, pid_option, with_client
from gpuprof_client.commands.options import job_option, json_option
from gpuprof_client.views import terminal
from gpuprof_client.views.diagnosis_view import diagnosis_lines
from gpuprof_daemon.api.inspection import Diagnosis
from gpuprof_protos.errors import GpuprofError, NoJobError, NotFoundError, UnreachableError, UsageError
from gpuprof_protos.formats.manifest import CaptureOptions


@click.command("diagnose")
@job_option
@pid_option
@click.option("--capture", is_flag=True, help="Also take the capture that the answer needs, and use it.")
@from_option
@json_option
@with_client
def command(
    client: Client, job: str | None, pids: tuple[int, ...], capture: bool, folder: Path | None, as_json: bool
) -> None:
    """Say what is wrong with a running job, or why one has ended, and what to do next.

    Finds stragglers, slowdowns, slow steps, bottlenecks and hangs from what the ranks publish all the time.
    Without --capture it records nothing. With --pid, a job that has no agent is sampled from outside for 5 to
    10 s, which can show a straggler or a hang. After a crash, it names the rank that failed first.

    \b
    gpuprof-ctl diagnose
    gpuprof-ctl diagnose --pid 4711
    """
    check_pids(client, pids, job)
    if folder and pids:
        raise UsageError("--from is for a job that has ended, and --pid for one that runs; give one of them")
    if pids:
        diagnosis = _diagnose_processes(client, pids, capture=capture)
    else:
        diagnosis = client.diagnose_ended(job, folder=folder) if folder else _diagnose_job(client, job)
    more = {"capture": _look_closer(client, diagnosis)} if capture else {}
    if as_json:
        terminal.print_json(asdict(diagnosis) | more)
        return
    for line in diagnosis_lines(diagnosis):
        terminal.say(line)


def _diagnose_job(client: Client, job: str | None) -> Diagnosis:
    """The running job, or else the one that ended last. A job that is starting comes before that one."""
    try:
        return client.diagnose(job)
    except NotFoundError as no_live_job:
        from gpuprof_client.launch.starting import jobs_without_agent, starting_job

        try:
            diagnosis = client.diagnose_ended(job)
        except (NoJobError, UnreachableError):
            raise no_live_job from None
        # The launcher of a job that has just crashed looks like one that is starting.
        ended_at = diagnosis.end.at if diagnosis.end else 0.0
        if not client.cluster.is_remote and starting_job(job, since=ended_at):
            raise
        if job is None and not client.cluster.is_remote and (others := jobs_without_agent()):
            diagnosis.notes.append(others)
        return diagnosis


def _diagnose_processes(client: Client, pids: tuple[int, ...], *, capture: bool) -> Diagnosis:
    from gpuprof_client.outside.diagnosis import diagnose_from_outside
    from gpuprof_client.outside.targets import agents_job, targets_in
    from gpuprof_client.outside.torch_jobs import choose_jobs

    jobs = choose_jobs(pids)
    if name := agents_job(targets_in(jobs)):  # Agents know far more than samples show.
        return client.diagnose(name)
    if len(jobs) > 1:
        raise UsageError(f"those are {len(jobs)} jobs; choose with {' or '.join(map(str, jobs))}")
    if capture:
        raise UsageError(f"a capture needs the agent; first run `gpuprof-ctl attach {jobs[0].flags}`")
    return diagnose_from_outside(jobs[0])


def _look_closer(client: Client, diagnosis: Diagnosis) -> dict[str, object] | None:
    from gpuprof_client.report.folding import fold
    from gpuprof_client.views import capture_view

    if (plan := diagnosis.capture_plan) is None:
        is_rare = any(each.slow_steps for each in diagnosis.findings)
        why = "the slow steps are too far apart for one" if is_rare else "none would add to this answer"
        diagnosis.notes.append(f"no capture was taken, since {why}")
        return None
    options: dict[str, Any] = {plan.option: True} if plan.option else {}
    try:
        with capture_view.LiveProgress() as progress:
            capture = client.capture(
                job=diagnosis.job_id,
                ranks=plan.ranks,
                steps=plan.steps,
                options=CaptureOptions(**options),
                on_progress=progress,
                summary_only=client.cluster.is_remote,
            )
    except GpuprofError as error:
        diagnosis.notes.append(f"no capture could be taken: {error}")
        return None
    report, gaps = capture_view.report_of(capture)
    fold(diagnosis, capture, report)
    for warning in capture.warnings + gaps:
        terminal.warn(warning)
    return capture_view.to_json(capture)
