"""Starting worker processes."""

import re

from torchtriage.catalogue.stack.visibility import NoGpuVisible
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized

WORKER_ENDED = (
    "DataLoader worker (pid{...60} exited unexpectedly",
    "DataLoader worker exited unexpectedly",
    "is killed by signal: {Terminated|Aborted|Segmentation}",
    "Pin memory thread exited unexpectedly",
)
_FORKING = r"DataLoader|num_workers|multiprocess|\bfork|\bPool\(|gunicorn|celery|uwsgi|worker process"
_SPAWNING = r"multiprocessing/(?:reduction|popen_\w+|spawn|queues|connection)\.py|\bw\.start\(\)"
_SPAWNING_ON_WINDOWS = r"popen_spawn_win32|ForkingPickler\(file"
_CUDA_IN_A_DATASET = r"def __getitem__(?:(?!\n\s{0,8}(?:def|class) )[\s\S]){0,1200}?(?:\.cuda\(|\.to\(\W?cuda)"
_GUARD = 'move the work into a function, and call it under `if __name__ == "__main__":`'
_NO_WORKERS = "`num_workers=0` avoids workers altogether"


class CudaInForkedProcess(Diagnosis, id="cuda-in-forked-process"):
    """A forked process used CUDA.

    CUDA cannot be used after a fork from a process that had initialised it. DataLoader workers are forked by default on
    Linux.
    Fix: Keep workers on the CPU, or start them with `spawn`.
    """


class MissingMainGuard(Diagnosis, id="missing-main-guard"):
    """Spawned workers ran the whole script again.

    On Windows and macOS, and with `spawn` anywhere, each worker imports the main script.
    Fix: Put the script's work under `if __name__ == "__main__":`.
    """


class UnpicklableWorkerObject(Diagnosis, id="unpicklable-worker-object"):
    """A worker needs an object that cannot be pickled.

    Spawned workers receive the dataset and its functions by pickle, which cannot carry lambdas, local functions or open
    handles.
    Fix: Define functions at module level, and open handles inside the worker.
    """


@on("Cannot re-initialize CUDA in forked subprocess", "you need to avoid running any instruction using `torch.cuda`")
def forked(hit: Hit) -> Diagnosis:
    loader = hit.within(r"utils/data/") or hit.case.mentions("DataLoader")
    return CudaInForkedProcess.certain(
        f"a forked {'DataLoader worker' if loader else 'process'} uses CUDA, which its parent had already initialised",
        "return CPU tensors from the dataset and move them in the loop, or pass `multiprocessing_context='spawn'`"
        if loader
        else "start the processes with `multiprocessing.get_context('spawn')`",
    )


@on("CUDA error{| (3)}: initialization error", "cuda runtime error (3) : initialization error")
def initialization(hit: Hit) -> Diagnosis:
    if hit.case.mentions(_FORKING):
        return forked(hit).hedged()
    return Unrecognized.undecided(
        "CUDA could not be initialised in this process",
        commands.env("check the driver"),
        CudaInForkedProcess.possibly("the process may have been forked after CUDA was used"),
        NoGpuVisible.possibly("the driver may not be working"),
    )


@on(*WORKER_ENDED)
def worker_ended_at_start(hit: Hit) -> Diagnosis | None:
    if hit.case.reported(_CUDA_IN_A_DATASET):
        return forked(hit).hedged().ranked(Standing.FALLBACK)
    at_top_level = hit.user_frame and hit.user_frame.function == "<module>"
    return _died_on_import() if at_top_level and hit.case.facts.stack.os == "windows" else None


@on(
    "An attempt has been made to start a new process before the",
    "finished its bootstrapping phase",
    'The "freeze_support()" line can be omitted',
    in_code=True,
)
def unguarded(hit: Hit) -> Diagnosis | None:
    message = "each spawned worker imports the script, and so runs its top level again"
    return MissingMainGuard.certain(message, _GUARD) if hit.case.may_be_torch else None


@on("_fixup_main_from_path", in_code=True)
def unguarded_by_frames(hit: Hit) -> Diagnosis | None:
    """Without the message, the frames show the fault if the child's import went on to start workers of its own."""
    other_error = any(error.type and not re.search("BrokenPipe|Runtime", error.type) for error in hit.case.log.errors)
    started_workers = hit.case.mentions(
        r"DataLoaderIter|w\.start\(\)|_check_not_importing_main|BrokenPipe|[/\\]dataloader\.py"
    )
    diagnosis = unguarded(hit) if started_workers and not other_error else None
    return diagnosis and diagnosis.hedged().ranked(Standing.WEAK)


@on("Broken pipe")
def child_died_at_start(hit: Hit) -> Diagnosis | None:
    # Parent and child print at once, which can leave the frames in shreds.
    shredded = not hit.error and hit.case.logged(_SPAWNING_ON_WINDOWS)
    return _died_on_import() if (shredded or hit.within(_SPAWNING_ON_WINDOWS, 3)) and hit.case.about_torch else None


def _died_on_import() -> Diagnosis:
    message = "a spawned worker died while it imported the script, which an unguarded top level brings about"
    return MissingMainGuard.likely(message, _GUARD).ranked(Standing.FALLBACK)


@on(
    "{Can't pickle|Can't get} local object '{name:text}",
    "Can't pickle local object",
    "Can't pickle {name:text}:",
    "{cannot|can't} pickle {name:text} object",
    "objects cannot be pickled",
    "Can't get attribute '{name:word}' on <module '__{mp_|}main__'",
    "Cowardly refusing to serialize non-leaf tensor",
    "ctypes objects containing pointers cannot be pickled",
)
def unpicklable(hit: Hit) -> Diagnosis | None:
    cut_short = all(frame.package is None and "dump" not in frame.code for frame in hit.frames[-1:])
    is_bare_closure = "local object" in hit.message and not hit.frames  # little else pickles a whole data set
    spawning = hit.within(_SPAWNING) or is_bare_closure or (cut_short and _may_spawn(hit))
    if not spawning or not hit.case.may_be_torch:
        return None
    what = f"`{hit['name'].partition(chr(39))[0]}`" if hit["name"] else "an object"
    advice = "open such handles inside the worker, on first use, rather than in `__init__`"
    if re.search(r"local|lambda|get attribute|function", hit.message):
        advice = "define it at the top level of an importable module; `functools.partial` can stand in for a lambda"
    message = f"spawned workers get their work by pickle, which cannot carry {what}"
    return UnpicklableWorkerObject.certain(message, advice, _NO_WORKERS)


def _may_spawn(hit: Hit) -> bool:
    """Without the frames that would show it. Windows and macOS spawn every DataLoader worker."""
    if hit.frames:
        return hit.case.facts.stack.os in ("windows", "macos") and hit.within(r"(?i)loader|\.fit\(", 1)
    return bool(hit.case.mentions(_FORKING + r"|spawn|\bwin(?:dows|\d)|enumerate\(\w{0,30}loader"))


@on("Ran out of input")
def parent_could_not_pickle(hit: Hit) -> Diagnosis | None:
    """This is the child's side of it. The parent's own error, where that is shown, says more."""
    starting = hit.within(r"multiprocessing/spawn\.py|popen_spawn|w\.start\(\)|DataLoaderIter\(", 4)
    if not (starting and hit.case.about_torch) or hit.within(r"torch/serialization\.py"):
        return None
    return UnpicklableWorkerObject.likely(
        "a spawned worker got nothing from its parent, which failed to pickle its work",
        f"the parent's error, printed just before, names the object; {_NO_WORKERS}",
    ).ranked(Standing.FALLBACK)
