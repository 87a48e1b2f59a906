"""Starting the ranks and their process group."""

import re

from torchtriage.catalogue.distributed.interconnect import DEBUG_NCCL, InterconnectFailure, is_distributed
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.report import Confidence, Fix

_ONE_GPU_EACH = (
    "start no more processes than there are GPUs, and call `torch.cuda.set_device(local_rank)` first in each"
)
_IN_USE = (
    "Address already in use",
    "EADDRINUSE",
    "Only one usage of each socket address",
    "Tried to launch distributed communication on port",
)
_OTHER_REASON_NOT_TO_LISTEN = r"server socket .{0,200}(?:Permission denied|EACCES|not supported)"
_LAUNCHERS_VARIABLE = r"""(?x) KeyError:\ \W? (?: (?:LOCAL_|NODE_)?(?:RANK|WORLD_SIZE) | OMPI_COMM_WORLD_\w{1,20}
    | MASTER_(?:ADDR|PORT|HOST) | SLURM_(?:PROCID|LOCALID|NODEID|NTASKS|(?:JOB_)?NODELIST) )\b"""
_USE_GLOO = "pass `backend='gloo'` to `init_process_group`"


class DuplicateGpuRanks(Diagnosis, id="duplicate-gpu-ranks"):
    """Two ranks share a GPU.

    NCCL needs one GPU for each rank. There are more processes than GPUs, or the ranks never selected their own.
    Fix: Call `torch.cuda.set_device(local_rank)` first, and start no more processes than GPUs.
    """


class PortInUse(Diagnosis, id="port-in-use"):
    """The rendezvous port is occupied.

    Another job, or what is left of an earlier one, listens on it. Every job uses 29500 unless told otherwise.
    Fix: Use `torchrun --standalone`, or another `--master-port`.
    """


class ProcessGroupNotInitialized(Diagnosis, id="process-group-not-initialized"):
    """Distributed code runs without a process group.

    The script was started with plain `python`, so the launcher's variables are unset; or it reaches a collective or
    SyncBatchNorm without `init_process_group`.
    Fix: Start it with `torchrun`, or guard the call with `dist.is_initialized()`.
    """


class LauncherArgumentMismatch(Diagnosis, id="launcher-argument-mismatch"):
    """The script and the launcher disagree on the rank argument.

    Since 2.0, `torch.distributed.launch` passes `--local-rank`, with a hyphen. `torchrun` passes no argument and sets
    `LOCAL_RANK`.
    Fix: Accept both spellings, and default to `LOCAL_RANK`.
    """

    @classmethod
    def of_parser(cls, confidence: Confidence = "certain", renamed: bool = True) -> "LauncherArgumentMismatch":
        hyphen = "since torch 2.0, torch.distributed.launch passes `--local-rank`, which the script does not take"
        advice = 'declare `add_argument("--local-rank", "--local_rank", type=int, default=os.getenv("LOCAL_RANK", 0))`'
        message = hyphen if renamed else "the script and its launcher disagree on `--local_rank`"
        return cls(message, confidence).advising(advice)


class BackendUnavailable(Diagnosis, id="backend-unavailable"):
    """This build lacks the distributed backend.

    NCCL is only in CUDA builds for Linux, and MPI only in builds from source.
    Fix: Use the `gloo` backend, or run under Linux or WSL.
    """


@on("Duplicate GPU detected{?} : rank {a:int} and rank {b:int} both")
def duplicate_gpu(hit: Hit) -> Diagnosis:
    ranks = f"ranks {hit['a']} and {hit['b']}" if hit["a"] else "two ranks"
    message = f"{ranks} are on the same GPU, which NCCL refuses"
    return DuplicateGpuRanks.certain(message, _ONE_GPU_EACH).explaining(InterconnectFailure)


@on("ncclInvalidUsage", "invalid usage{,| (run with} NCCL")
def invalid_usage(hit: Hit) -> Diagnosis:
    message = "NCCL reports invalid usage, which at start-up nearly always means two ranks on one GPU"
    return DuplicateGpuRanks.likely(message, _ONE_GPU_EACH, DEBUG_NCCL).ranked(Standing.WEAK)


@on(*_IN_USE, "server socket has failed to listen on any local network address")
def port_in_use(hit: Hit) -> Diagnosis | None:
    if not is_distributed(hit) and not re.search("RuntimeError|distributed", hit.message):
        return None
    if hit.frames and not hit.within(r"accelerate|distributed|c10d|init_process_group|TCPStore"):
        return None
    if hit.case.logged(_OTHER_REASON_NOT_TO_LISTEN) and not hit.case.said(*_IN_USE):
        return None
    number = hit.case.logged(r"(?:(?:bind to|listen on) (?:\[::\]|0\.0\.0\.0):|address\. port: )(\d{1,5})")
    return PortInUse.certain(
        f"the rendezvous port{f' {number[1]}' if number else ''} is taken by another process",
        commands.torchrun(hit, "on one machine, let torchrun choose a free port", "--standalone"),
        "otherwise pass another port (`--master-port`, `--main_process_port`), or end what is left of the earlier job",
    )


def _use_a_launcher(hit: Hit) -> Fix | None:
    return commands.torchrun(hit, "start it through a launcher", "--standalone --nproc-per-node 1")


@on(
    "environment variable {name:word} expected, but not set",
    LinePattern("KeyError: ", _LAUNCHERS_VARIABLE),
)
def launcher_variable_unset(hit: Hit) -> Diagnosis:
    if "LOCAL_RANK" in hit.message and hit.case.logged(r"-m torch\.distributed\.launch(?!.*use[-_]env)"):
        return LauncherArgumentMismatch.likely(
            "this launcher passes the rank as an argument, and the script reads LOCAL_RANK",
            "start it with `torchrun`, or add `--use_env`",
        )
    message = "the script reads variables that only a launcher sets"
    if re.search("SLURM_|OMPI_|MASTER_HOST", hit.message):
        advice = "start it through the launcher that the project names, such as `srun` or `mpirun`"
        return ProcessGroupNotInitialized.certain(message, advice)
    return ProcessGroupNotInitialized.certain(message, _use_a_launcher(hit))


@on("Please use `FORCE_TORCHRUN=1` to launch", "Please launch distributed training with")
def launcher_demanded(hit: Hit) -> Diagnosis:
    message = "this setup needs several processes, and the job was started without a launcher"
    return ProcessGroupNotInitialized.certain(message, "start it with `torchrun`, or set `FORCE_TORCHRUN=1`")


@on(
    "Default process group {has not been|is not} initialized",
    "torch.distributed needs to be initialized first",
    "parallel group is not initialized",
    "collective only supported in process-group mode",
)
def no_process_group(hit: Hit) -> Diagnosis:
    sync_norm = hit.within(r"batchnorm\.py") or hit.case.mentions("SyncB(?:atch)?N")
    return ProcessGroupNotInitialized.certain(
        f"{'SyncBatchNorm' if sync_norm else 'a distributed call'} ran without `init_process_group`",
        "on one process, use plain BatchNorm" if sync_norm else "guard the call with `dist.is_initialized()`",
        _use_a_launcher(hit),
    )


@on(
    "unrecognized arguments: {...60}--local{-|_}rank",
    "not used by the HfArgumentParser: ['--local-rank",
    "{No such option|Unknown command line flag|unrecognized option}{:|} {--|}local{-|_}rank",
    "the following arguments are required: --local_rank",
    "Could not consume arg: --local{-|_}rank",
)
def rank_argument(hit: Hit) -> Diagnosis:
    renamed = "local-rank" in hit.message
    command = commands.check(hit, "find the declaration") if renamed else None
    return LauncherArgumentMismatch.of_parser(renamed=renamed).advising(command)


@on("in Lightning, but the number of {tasks per node|nodes} configured in SLURM")
def tasks_and_devices(hit: Hit) -> Diagnosis:
    message = "Slurm starts another number of processes than the Trainer expects"
    return LauncherArgumentMismatch.certain(
        message, "make `--ntasks-per-node` equal `devices`, and `--nodes` `num_nodes`"
    )


def _on_this_system(hit: Hit) -> str:
    return {"windows": " on Windows", "macos": " on macOS"}.get(hit.case.facts.stack.os or "", "")


@on(
    "Distributed package doesn't have {backend:word} built in",
    "the distributed {backend:word} backend is not available",
)
def backend_missing(hit: Hit) -> Diagnosis:
    where = _on_this_system(hit)
    return BackendUnavailable.certain(
        f"PyTorch{where} has no {hit['backend']} backend",
        _USE_GLOO + (", or run under WSL" if hit.case.facts.stack.os == "windows" else ""),
        commands.env("on Linux this means a CPU build") if not where and hit["backend"] == "NCCL" else None,
    ).explaining(InterconnectFailure)


@on("Attempted to get default timeout for nccl backend, but NCCL support is not compiled")
def nccl_asked_for(hit: Hit) -> Diagnosis:
    """The warning comes just before the error, and is sometimes all that is quoted."""
    return BackendUnavailable.likely("this PyTorch has no NCCL backend", _USE_GLOO).ranked(Standing.WARNING)


@on("use_libuv was requested but PyTorch was buil{d|t} without libuv")
def libuv_missing(hit: Hit) -> Diagnosis:
    return BackendUnavailable.certain("this build's rendezvous store lacks libuv", "set `USE_LIBUV=0`")


@on(
    "module 'torch.distributed' has no attribute '{init_process_group|is_initialized|ReduceOp|group|get_rank}'",
    "torch.distributed is not available",
    "torch.distributed built without support",
    "No module named 'torch._C._distributed_c10d'",
)
def built_without_distributed(hit: Hit) -> Diagnosis:
    return BackendUnavailable.likely(
        f"this PyTorch was built without torch.distributed{_on_this_system(hit)}",
        "guard its use with `torch.distributed.is_available()`, or install a build that has it",
    )
