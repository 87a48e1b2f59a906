"""Running out of RAM, shared memory or file descriptors."""

import re

from torchtriage.catalogue.distributed.collectives import CollectiveDesync
from torchtriage.catalogue.distributed.interconnect import (
    DEBUG_NCCL,
    NCCL_SYSTEM_ERROR,
    InterconnectFailure,
    may_be_local,
)
from torchtriage.catalogue.processes.signals import (
    SENT_BY_SOMEONE,
    SIGKILL,
    JobKilledExternally,
    ended_by_the_scheduler,
)
from torchtriage.catalogue.processes.workers import WORKER_ENDED
from torchtriage.catalogue.stack.toolkit import BUILD_FAILED
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized
from torchtriage.model.report import Fix
from torchtriage.strings import format_bytes

_ENLARGE_SHM = "start the container with `--shm-size=8g` or `--ipc=host`"


class HostOutOfMemory(Diagnosis, id="host-out-of-memory"):
    """The machine ran out of RAM.

    Linux ends the largest process with SIGKILL, which leaves no traceback. Every DataLoader worker and every rank holds
    its own copy of what it loads.
    Fix: Ask for more memory, use fewer workers, and load data lazily.
    """


class SharedMemoryExhausted(Diagnosis, id="shared-memory-exhausted"):
    """Shared memory is too small.

    DataLoader workers and NCCL pass data through `/dev/shm`, of which a container gets 64 MB by default.
    Fix: Start the container with `--shm-size=8g` or `--ipc=host`.
    """


class TooManyOpenFiles(Diagnosis, id="too-many-open-files"):
    """Shared tensors used up the file descriptors.

    Each tensor that a worker sends keeps a descriptor open for as long as it is referenced.
    Fix: Clone batches that you keep, raise `ulimit -n`, or use the `file_system` sharing strategy.
    """


@on(
    "DefaultCPUAllocator: {can't allocate|not enough} memory{?}: you tried to allocate {bytes:int} bytes",
    "not enough memory: you tried to allocate",
)
def host_allocation(hit: Hit) -> Diagnosis:
    size = hit.number("bytes")
    return HostOutOfMemory.certain(
        f"the machine's RAM has no room for a tensor{f' of {format_bytes(size)}' if size else ''}",
        "lower the batch or input size, load data lazily, and use fewer workers",
    )


@on("paging file is too small", "[WinError 1455]", "页面文件太小")
def paging_file(hit: Hit) -> Diagnosis:
    return HostOutOfMemory.certain(
        "Windows ran out of committed memory: each worker process loads PyTorch's CUDA libraries again",
        "lower `num_workers`, or enlarge the paging file",
    )


@on(
    "oom-kill event",
    "oom_kill event",
    "Out of memory: Kill{ed|} process",
    "invoked oom-killer",
    "OOMKilled",
    LinePattern(": Out Of Memory", r"task \d{1,6}: Out Of Memory"),
    "Exceeded {job|step} memory limit",
    "due to the node running low on memory",
    "crashed after using all available RAM",
    "TERM_MEMLIMIT",
    "exceeded {virtual |}memory limit ({...60}), being killed",
    "PBS: job killed: {v|}mem",
    LinePattern("OUT_OF_ME", r"State(?:: |=)OUT_OF_MEMORY|\bOUT_OF_ME(?:MORY|\+)[ |]{1,40}0:125"),
)
def oom_killer(hit: Hit) -> Diagnosis:
    diagnosis = HostOutOfMemory.certain(
        "the job was killed for using more RAM than it may (this is not GPU memory)",
        "ask for more (`--mem` in Slurm), use fewer DataLoader workers, and keep `loss.item()` rather than tensors",
    ).explaining(JobKilledExternally, CollectiveDesync, InterconnectFailure, text="worker|signal|killed")
    # The kernel's log also tells of other programs, and of other days.
    victim = re.search(r"process \d{1,8} \(([^)]{1,40})\)", hit.message)
    if "invoked" in hit.message or (victim and not re.search(r"python|^pt_|torch|ray|vllm|\.py", victim[1], re.I)):
        return diagnosis.hedged().ranked(Standing.FALLBACK)
    return diagnosis.blaming(_killed_ranks(hit))


@on(
    "Cannot allocate memory",
    "std::bad_alloc",
    ": bad allocation",
    "(-4:Insufficient memory)",
    "Too large swap space",
    "because it was killed by your OS due to running out of RAM",
    LinePattern("MemoryError", r"(?<![A-Za-z])(?:_Array)?MemoryError\b"),
)
def system_allocation(hit: Hit) -> Diagnosis | None:
    if not hit.case.may_be_torch or re.search(r"DefaultCPUAllocator|ibv_|cudaError", hit.message):
        return None
    return HostOutOfMemory.likely("the machine ran out of RAM", "load data lazily, and use fewer workers")


@on(
    "Killed signal terminated program {cc1plus|cicc}",
    "internal compiler error: Killed (program",
    "Killed{...12}ninja: build stopped",
)
def compiler_killed(hit: Hit) -> Diagnosis:
    diagnosis = HostOutOfMemory.likely(
        "the compiler was killed for its RAM", "compile fewer files at once: `MAX_JOBS=1`"
    )
    return diagnosis.explaining(text=BUILD_FAILED)


@on("One of the subprocesses has abruptly died during map operation")
def map_worker_died(hit: Hit) -> Diagnosis:
    advice = "lower `num_proc` and `writer_batch_size`; without `num_proc`, any other error shows itself"
    return HostOutOfMemory.likely("a worker of `map` was killed, as a rule for its RAM", advice).ranked(
        Standing.FALLBACK
    )


KILLED = HostOutOfMemory.likely(
    "a process was ended by SIGKILL, which is how Linux deals with running out of RAM",
    Fix("confirm it on that machine", "dmesg -T | grep -i 'killed process'"),
    "use fewer workers, load data lazily, or ask for more memory",
)


@on(*SIGKILL)
def killed(hit: Hit) -> Diagnosis | None:
    if not hit.case.may_be_torch:
        return None
    if ended_by_the_scheduler(hit):
        return Unrecognized.echo("a process was ended by SIGKILL")
    diagnosis = KILLED.ranked(Standing.WEAK if "DataLoader" in hit.message else Standing.FALLBACK)
    return diagnosis.blaming(_killed_ranks(hit)).explaining(CollectiveDesync)


def _killed_ranks(hit: Hit) -> list[int]:
    """torchrun's headline names the lowest rank that failed. Its summary shows which one got the signal."""
    text = "\n".join(line.text for line in hit.case.log.lines if "rank" in line.text or "exitcode" in line.text)
    summary = re.findall(r"rank {1,8}: (\d{1,6}) \(local_rank: \d{1,6}\)\s{1,8}exitcode {1,4}: -9\b", text)
    if hit.case.logged(r"torchrun|distributed[./]elastic|accelerate|deepspeed"):
        tasks = []  # a Slurm task is then a whole node
    else:
        tasks = re.findall(r"task (\d{1,6}): (?:Out Of Memory|Killed)", hit.case.text)
    return list(map(int, summary or re.findall(r"-9\) local_rank: (\d{1,6})", text) or tasks))


@on(
    "is killed by signal: Bus error",
    "Unexpected bus error encountered in worker",
    "insufficient shared memory",
    "unable to write to file </torch_",
    "unable to allocate shared memory",
    "Error while creating shared memory segment",
    "failed to extend /dev/shm/nccl",
    "posix_fallocate failed",
)
def shared_memory_full(hit: Hit) -> Diagnosis:
    return SharedMemoryExhausted.certain(
        "shared memory (`/dev/shm`), through which workers and NCCL pass tensors, is full",
        f"{_ENLARGE_SHM}; until then, use `num_workers=0`",
    ).explaining(InterconnectFailure)


@on("Couldn't open shared file mapping")
def shared_memory_full_on_windows(hit: Hit) -> Diagnosis:
    return SharedMemoryExhausted.certain(
        "Windows has no shared memory left for the tensors that workers hand over; it comes out of the paging file",
        "lower `num_workers` and `prefetch_factor`, or enlarge the paging file",
    ).explaining(HostOutOfMemory)


@on(
    "Signal 7 (SIGBUS) received",
    "{died with <Signals.|terminated with signal }SIGBUS",
    "{exitcode|return code}{:|=} -7",
    "Bus error (core dumped)",
    "Caught signal 7 (Bus error",
)
def bus_error(hit: Hit) -> Diagnosis | None:
    return shared_memory_full(hit).hedged().ranked(Standing.FALLBACK) if hit.case.may_be_torch else None


@on("No space left on device (28)")
def no_space_for_shared_tensor(hit: Hit) -> Diagnosis | None:
    """With the number at its end, this is torch's own wording. Its frames tell a shared tensor from a file."""
    sharing = hit.within(r"_share_(?:fd|filename)|_new_shared|share_memory|multiprocessing/(?:reductions?|queues)\.py")
    return shared_memory_full(hit).hedged().ranked(Standing.WEAK) if sharing else None


@on(*NCCL_SYSTEM_ERROR)
def nccl_in_a_container(hit: Hit) -> Diagnosis | None:
    if not may_be_local(hit):
        return None
    message = "NCCL failed in a container, where `/dev/shm` is 64 MB by default"
    if not hit.case.mentions("docker|container|kubernetes"):
        return SharedMemoryExhausted.possibly(message, _ENLARGE_SHM, DEBUG_NCCL)
    diagnosis = SharedMemoryExhausted.likely(message, _ENLARGE_SHM, DEBUG_NCCL).ranked(Standing.WEAK)
    return diagnosis.or_else(InterconnectFailure.in_a_system_call(hit.case))


@on("received {0|%d} items of ancdata", "unable to open shared memory object")
def out_of_descriptors(hit: Hit) -> Diagnosis:
    return TooManyOpenFiles.certain(
        "tensors from DataLoader workers used up this process's file descriptors",
        "`.clone()` what you keep from each batch, or call `torch.multiprocessing.set_sharing_strategy('file_system')`",
        Fix("or raise the limit", "ulimit -n 65535"),
    )


@on("Too many open files")
def too_many_open_files(hit: Hit) -> Diagnosis | None:
    return out_of_descriptors(hit) if hit.case.about_torch else None


@on(*WORKER_ENDED)
def worker_ended(hit: Hit) -> Diagnosis:
    ended = Unrecognized.echo("a DataLoader worker ended without an exception", also_at_shutdown=True)
    if "signal: Terminated" in hit.message:  # a worker ends quietly at its own parent's SIGTERM
        return ended.or_else(SENT_BY_SOMEONE, HostOutOfMemory.possibly("`earlyoom` sends SIGTERM when RAM is low"))
    return ended.advising("run with `num_workers=0`, so that the failure happens in the main process").or_else(
        HostOutOfMemory.possibly("the worker may have been killed for its memory use"),
        SharedMemoryExhausted.possibly("in a container, `/dev/shm` may be too small"),
        TooManyOpenFiles.possibly("each tensor that a worker hands over takes a file descriptor"),
    )
