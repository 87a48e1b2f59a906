"""A job that was ended from outside."""

import re

from torchtriage.catalogue.distributed.collectives import CollectiveDesync
from torchtriage.catalogue.distributed.interconnect import InterconnectFailure
from torchtriage.catalogue.processes.interruptions import INTERRUPTED
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized

SIGKILL = (
    "is killed by signal: Killed",
    "Signal 9 (SIGKILL)",
    "terminated with signal SIGKILL",
    "Command terminated by signal 9",
    "died with <Signals.SIGKILL",
    "{exitcode|exit code|return code}{:|=|} -9",
    "{exit code|exit status|exited with code}{:|} 137",
    LinePattern("Killed", r"(?:^|\d\s{1,8}|\]|: |it/s|s/it)Killed(?:\s{2}|[\s%]?$|: 9)"),
    LinePattern("Killed", r"""(?i)[`"']killed[`"']"""),
)
# The words of Slurm, PBS, LSF, Kubernetes and SageMaker. Their limits on memory are in host_memory.py.
_OUT_OF_TIME = (
    "CANCELLED AT {...40}DUE TO TIME LIMIT",
    "has exceeded its time limit and its allocation has been revoked",
    "PBS: job killed: {walltime|cput}",
    "TERM_{RUNLIMIT|CPULIMIT|DEADLINE|WINDOW}",
    "was active {on the node longer than the|longer than} specified deadline",
    "MaxRuntimeExceeded",
    "Job not requeued because: timed-out",
)
_PREEMPTED = (
    "CANCELLED AT {...40}DUE TO {PREEMPTION|JOB REQUEUE}",
    "TERM_PREEMPT",
    "The node was low on resource",
    "in response to imminent node shutdown",
)
_NODE_FAILED = ("CANCELLED AT {...40}DUE TO NODE FAILURE", "error: Node failure on")
_ACCOUNTED = r"(?:\b(?:Job)?State(?:: |=)%s\b|^\d[\d_]{0,20}[ |].{0,200}\b%s[ |]{1,40}\d{1,3}:\d{1,2}\b(?!:))"
_TASK_CRASHED = "srun: error: {...80}: task{s|} {...40}: {Segmentation|Aborted|Bus error|Illegal|Floating|Exited with}"
# A batch script goes on after the commands that set it up have failed.
_NOT_WHAT_ENDED_IT = r"signal|terminated|worker|SystemExit|\bconda\b|\bLmod\b"


class JobKilledExternally(Diagnosis, id="job-killed-externally"):
    """Something outside ended the job.

    A closed terminal sends SIGHUP, and a scheduler sends SIGTERM at a time limit, for a preemption, or when a node
    fails. The program did nothing wrong.
    Fix: Run under `tmux` or a scheduler, ask for more time, and resume from a checkpoint.
    """


def ended_by_the_scheduler(hit: Hit) -> bool:
    """Return whether a scheduler says why it ended the last attempt, or had begun to end it."""
    reasons = hit.case.hits(*_OUT_OF_TIME, *_PREEMPTED, *_NODE_FAILED)
    return any(not reason.line.superseded for reason in reasons) or _follows(hit, "CANCELLED AT 20")


def _after_a_crash(hit: Hit) -> Diagnosis | None:
    """Slurm also ends a step when one of its own tasks has failed, and says so only in recent releases."""
    if not (
        hit.case.said("DUE TO TASK FAILURE") or _follows(hit, _TASK_CRASHED, "srun: Terminating {StepId|job step}")
    ):
        return None
    echo = Unrecognized.echo("the scheduler ended the other tasks after one had failed")
    return echo.advising("give the output of the task that failed first")


def _follows(hit: Hit, *wordings: str) -> bool:
    """Return whether these words stand before the hit, in its file and its attempt."""
    lines = (other.line for other in hit.case.hits(*wordings))
    return any(line.file == hit.line.file and line.order < hit.line.order and not line.superseded for line in lines)


def _in_accounts(state: str) -> LinePattern:
    """Return the pattern of a job's state, as `sacct`, `seff` and `scontrol` show it."""
    return LinePattern(state, _ACCOUNTED % (state, state))


def _by_the_scheduler(hit: Hit, reason: str, advice: str) -> Diagnosis:
    diagnosis = JobKilledExternally.certain(f"the scheduler ended the job ({reason})", advice)
    if _follows(hit, _TASK_CRASHED, "collective operation timeout"):
        return diagnosis.ranked(Standing.SIGN)  # it had failed already, and was left hanging
    return diagnosis.explaining(CollectiveDesync, text=_NOT_WHAT_ENDED_IT).ranked(Standing.FALLBACK)


@on(*_OUT_OF_TIME, _in_accounts("TIMEOUT"))
def out_of_time(hit: Hit) -> Diagnosis:
    advice = "ask for more time (`--time` in Slurm) or another queue, and resume from a checkpoint"
    return _by_the_scheduler(hit, "time limit", advice)


@on(*_PREEMPTED, _in_accounts("PREEMPTED"))
def preempted(hit: Hit) -> Diagnosis:
    reason = "job requeue" if "REQUEUE" in hit.message else "preemption or eviction"
    advice = "resume from a checkpoint (Slurm's `--requeue` restarts the job), or use a queue that is not preempted"
    return _by_the_scheduler(hit, reason, advice)


@on(*_NODE_FAILED, _in_accounts("NODE_FAIL"))
def node_failed(hit: Hit) -> Diagnosis:
    """The scheduler notices this minutes after the other ranks have."""
    node = hit.case.logged(r"error: Node failure on (\S{1,80})")
    diagnosis = JobKilledExternally.certain(
        f"the scheduler ended the job (node failure{f' on {node[1]}' if node else ''})",
        "resubmit it without that node (`--exclude` in Slurm), resume from a checkpoint, and tell the administrator",
    )
    return diagnosis.explaining(CollectiveDesync, InterconnectFailure, text=_NOT_WHAT_ENDED_IT).ranked(
        Standing.FALLBACK
    )


@on("PBS: job killed: ncpus", "TERM_{THREADLIMIT|PROCESSLIMIT}")
def too_many_cores(hit: Hit) -> Diagnosis:
    advice = "ask for more cores, or lower `OMP_NUM_THREADS` and `num_workers`"
    return _by_the_scheduler(hit, "it used more cores than it had asked for", advice)


@on(
    "CANCELLED AT 20",
    "TERM_{OWNER|ADMIN|FORCE_OWNER|FORCE_ADMIN}: job killed",
    "Job allocation {n:int} has been revoked",
)
def cancelled(hit: Hit) -> Diagnosis | None:
    if re.search(r"DUE TO (?!SIGNAL|TASK)", hit.message):
        return None
    return _after_a_crash(hit) or JobKilledExternally.certain(
        "the job was cancelled, by a person or by the scheduler",
        "look up who did it (`sacct -j JOB -o State%30` in Slurm), and resume from a checkpoint",
    ).ranked(Standing.SIGN)


@on("DUE TO JOB NOT {ENDING WITH SIGNALS|RUNNING}", "FAILED (non-zero exit code or other failure mode)")
def step_ended(hit: Hit) -> Diagnosis:
    return Unrecognized.echo("the scheduler gave up on a step that had already failed or been ended")


SENT_BY_SOMEONE = JobKilledExternally.possibly("a scheduler or a person may have sent the signal")


@on(*SIGKILL)
def killed_by_someone(hit: Hit) -> Diagnosis:
    return SENT_BY_SOMEONE


@on("closing signal SIGHUP", LinePattern("Hangup", r"^Hangup$|signal: Hangup"))
def hung_up(hit: Hit) -> Diagnosis | None:
    diagnosis = JobKilledExternally.certain(
        "the job got SIGHUP: the terminal or SSH session that started it was closed",
        "run it inside `tmux` or under `setsid`; `nohup` does not protect torchrun, which handles SIGHUP itself",
    )
    return diagnosis.ranked(Standing.FALLBACK) if hit.case.may_be_torch else None


@on(LinePattern("Terminated", r"^Terminated$|\d Terminated  "))
def terminated(hit: Hit, signal: str = "SIGTERM") -> Diagnosis | None:
    diagnosis = JobKilledExternally.likely(
        f"the job got {signal} from outside: a time limit, a preemption or a `kill`",
        "look in the scheduler's records for the reason, and resume from a checkpoint",
    )
    return (_after_a_crash(hit) or diagnosis.ranked(Standing.FALLBACK)) if hit.case.may_be_torch else None


@on(
    "Received {signal:word} death signal",
    "SignalException: Process {n:int} got {signal|sigval}: {signal:int}",
    "multiprocessing.api.SignalException",
)
def launcher_signalled(hit: Hit) -> Diagnosis | None:
    match hit["signal"].removeprefix("Signals."):
        case "1" | "SIGHUP":
            return hung_up(hit)
        case "2" | "SIGINT":
            return INTERRUPTED
        case signal:
            return terminated(hit) if signal in ("15", "SIGTERM") else terminated(hit, "a signal")
