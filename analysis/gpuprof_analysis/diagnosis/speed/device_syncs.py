"""Say where a host waits for its GPU, and so cannot queue work ahead of it.

A ledger shows that the GPU's queue runs dry, but not for how long the GPU is then idle. Only a trace does.
"""

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import Account
from gpuprof_analysis.diagnosis.speed.window import Window
from gpuprof_protos.formats.ledger import SYNC, SYNC_IN_MODEL, Notes
from gpuprof_protos.formats.vitals import OTHER
from gpuprof_protos.text.frames import Location

# The time that the host sets the pace for is known from about 100 samples, so to a twentieth of a step, and
# kernels fill some of it. This share is five times that doubt.
_LEAST_PACED_SHARE = 0.25


def busiest_sync(notes: Notes) -> Location | None:
    """The line at which the host waits for its GPU. One in the model comes first, as each layer may stall."""
    for phase in (SYNC_IN_MODEL, SYNC):
        for location, _ in wording.by_function(wording.lines_in(notes, {phase}))[:1]:
            return location
    return None


def account_for_syncs(window: Window, account: Account) -> None:
    ledger = max(window.table.ledgers, key=lambda each: each.notes.host_paced_seconds)
    if not ledger.on_gpu or window.noise.one_look:
        return
    sync, explained = busiest_sync(ledger.notes), 0.0
    sampled = ledger.notes.sampled_seconds or 1.0
    in_model, outside = (
        wording.lines_in(ledger.notes, {phase}).total() / sampled for phase in (SYNC_IN_MODEL, SYNC)
    )
    for finding in account.findings:
        explained += (cost := finding.seconds_per_step or 0) * (finding.cause != "input")
        # Without its syncs, the host could hide only as much as it waits in them.
        could_hide = (in_model + outside) * window.usual_seconds > cost / 3
        if sync and could_hide and finding.kind == "bottleneck" and finding.cause in ("input", "host"):
            finding.evidence.insert(
                0, f"queued kernels cannot hide that, as the host waits for them in {sync}"
            )
    paced = (ledger.notes.host_paced_seconds - explained) / window.usual_seconds - in_model - outside
    own_python = wording.share_seen(ledger, OTHER)
    if in_model >= 2 * noise.LEAST_SHARE:
        what = f"the host waits for its GPU inside the model for {wording.percent(in_model)} of the time"
    elif paced >= _LEAST_PACED_SHARE:
        # The latest steps can be longer than the usual one.
        what = f"the GPU runs out of work during {wording.percent(min(paced, 1.0))} of a step"
        what += ", and the host waits for it" * bool(sync)
    elif sync and not ledger.marks_forward and own_python >= 2 * noise.LEAST_SHARE:
        what = f"the job's own Python takes {wording.percent(own_python)} of the time, and waits for the GPU"
    else:
        return
    where = f" in {sync}" if sync else ""
    account.unseen.append(f"{what}{where}; `diagnose --capture` measures how long the GPU is idle")
    account.needs_capture = True
