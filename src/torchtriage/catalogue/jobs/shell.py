"""Commands that a shell, a program or a scheduler cannot start."""

import re

from torchtriage.catalogue.packages.interpreter import WrongInterpreter
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.progress import FAR
from torchtriage.engine.rules import on, on_unknown
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.report import Fix

STARTS_A_PROCESS = r"subprocess\.py:_execute_child|os\.py:_?exec"
_NOT_FOUND = (": not found", ": command not found")
_NAME = r"(?P<name>[^\s:]{1,200})"
_SLURM = ("sbatch", "srun", "salloc", "squeue", "scontrol", "sinfo")
_WITHOUT_SLURM = (
    "without Slurm, start the program directly, with `python` or `torchrun` (or choose the tool's local scheduler); "
    "on a cluster, submit from the login node"
)
_NO_CLUSTER = (
    "Unable to contact slurm controller",
    "Could not establish a configuration source",
    "Unable to process configuration file",
)
# What starts a job, and the distribution that installs it.
_LAUNCHERS = {
    "torchrun": "", "accelerate": "accelerate", "deepspeed": "deepspeed", "yolo": "ultralytics", "mim": "openmim",
    "llamafactory-cli": "llamafactory", "tune": "torchtune", "swift": "ms-swift", "trl": "trl", "vllm": "vllm",
}  # fmt: skip
_TOOLS = {
    "huggingface-cli": "huggingface_hub", "hf": "huggingface_hub", "tensorboard": "tensorboard", "wandb": "wandb",
    "gdown": "gdown", "ninja": "ninja", "cmake": "cmake", "uv": "uv",
}  # fmt: skip
_COMMANDS = "|".join([*_SLURM, "ffmpeg|ffprobe|mpirun|python3?|torchrun|deepspeed|ninja|cmake|git|[a-z]{1,20}-cli"])
_FOR_OTHER_RULES = (
    r"import|from|def|class|print|nvcc|nvidia-smi|cl|g?cc|[gc]\+\+|.{0,200}(?:-gcc|-g\+\+|-cc|-c\+\+|\.py)"
)
_PROGRAMS = r"(?i)\b(?:ffmpeg|ffprobe|espeak(?:-ng)?|sox|tesseract|graphviz|colmap|git(?= exec)|pdsh|swig|cmake)\b"
_SAYS_ABSENT = r"(?i)(?:not|must be) installed|n[o']t (?:find|(?:be )?found)|(?:on|in) your .{0,12}PATH|Bad git|No ff"


class CommandNotFound(Diagnosis, id="command-not-found"):
    """A launcher, a scheduler or a tool is not on this machine or its PATH.

    It is not installed, or its environment is not active: a batch job and `sh` do not read the settings of an
    interactive shell. Windows line ends and a broken `\\` at the end of a line also make a shell look for a command.
    Fix: Activate the environment or install the command. Without Slurm, start the program directly.
    """


class ScriptNotRunnable(Diagnosis, id="script-not-runnable"):
    """A shell script is started in a way that cannot run it.

    On Debian and Ubuntu, `sh` lacks the arrays and substitutions of bash. Files from an archive lose the permission to
    be executed.
    Fix: Start it with `bash script.sh`.
    """


class JobRejected(Diagnosis, id="job-rejected"):
    """The scheduler refuses the job's request.

    Scripts name the partition, the account and the GPUs of the cluster that they were written on.
    Fix: Set the `#SBATCH` lines to what `sinfo` lists.
    """


def complaint(hit: Hit, diagnosis: Diagnosis, standing: Standing = Standing.WARNING) -> Diagnosis | None:
    """Rank a command's complaint. A shell script goes on after one, so it need not be what ended the job."""
    if hit.error and hit.error.frames:
        return diagnosis.ranked(Standing.WEAK)
    lines = hit.case.log.lines
    later = lines[hit.match.last + 1 : hit.match.last + 1 + FAR]
    outlasted = len(later) == FAR and later[-1].file == hit.line.file and hit.case.is_job_log
    if outlasted or any(line.skipped for line in later) or hit.case.timelines[hit.line.file].steps.after(hit.line):
        return None
    return diagnosis.ranked(standing)


@on(
    LinePattern("command not found: ", rf"command not found: {_NAME}$"),
    LinePattern(": command not found", rf"(?:^|[\s`\"]){_NAME}: command not found"),
    LinePattern(": not found", rf"(?::| line) \d{{1,6}}: (?:exec: )?{_NAME}: not found"),
    LinePattern("未找到命令", rf"{_NAME}[:：] ?未找到命令"),
    LinePattern("is not recognized as", rf"'{_NAME}' is not recognized as (?:an internal|the name|a name)"),
    LinePattern("不是内部或外部命令", rf"'{_NAME}' ?不是内部或外部命令"),
    LinePattern("项识别为 cmdlet", r"无法将\W(?P<name>\S{1,200})\W项识别为"),
    LinePattern("not found, ", rf"Command '{_NAME}' not found, (?:did you mean|but can be)"),
    LinePattern("Jupyter command", r"Jupyter command `(?P<name>[\w.-]{1,60})` not found"),
    LinePattern("was not found; run without", r"(?P<name>Python) was not found; run without arguments"),
    LinePattern("execve():", rf"execve\(\): {_NAME}: No such file"),
    LinePattern("/bin/env: ", rf"\benv: ['‘]?{_NAME}: No such file"),
    LinePattern("executable file not found", rf'exec: \\?"{_NAME}: executable file not found'),
    LinePattern("Could not detect", rf'Could not detect "{_NAME}, are you indeed on a slurm'),
    LinePattern("No such file", rf"No such file or directory: '(?P<name>{_COMMANDS})'"),
    LinePattern("failed: No such file", rf"error: command '{_NAME}' failed: No such file"),
)
def not_found(hit: Hit) -> Diagnosis | None:
    return missing_command(hit, hit["name"])


def missing_command(hit: Hit, name: str) -> Diagnosis | None:
    """Return the diagnosis for a command that could not be started. Its name may be unknown."""
    if not name and hit.within(r"(?i)whisper|pydub|ffmpeg"):
        name = "ffmpeg"
    if not name and (hit.within(r"cpp_extension|_inductor|triton|setuptools|op_builder") or hit.case.said("build_ext")):
        return None  # a compiler
    if "\\r" in name:
        return windows_line_ends(hit)
    name = re.split(r"[/\\]", name.strip("'\"‘’`\\"))[-1]
    if re.fullmatch(_FOR_OTHER_RULES, name):
        return None
    if name.startswith("-") or "=" in name:
        diagnosis = CommandNotFound.likely(
            f"the shell took the argument `{name}` for a command, so the program did not get it",
            "end each continued line with `\\`, with no space, comment or empty line after it",
        )
        return complaint(hit, diagnosis)
    named = f"`{name}`" if name else "a command that the program starts"
    diagnosis = CommandNotFound.certain(f"{named} is not installed, or not on the PATH", *_ways_to_get(name))
    starts_the_job = name in (*_LAUNCHERS, *_SLURM, "mpirun") or name.lower().startswith("python")
    return complaint(hit, diagnosis, Standing.WEAK if starts_the_job or hit.error else Standing.WARNING)


def _ways_to_get(name: str) -> tuple[str | Fix, ...]:
    activate = "activate the environment that has it, in the job's script too"
    if not name:
        return ("install what the program calls (for audio and video, usually `ffmpeg`), and add its folder to `PATH`",)
    if name in _SLURM:
        return (_WITHOUT_SLURM,)
    if name == "torchrun":
        return activate, "or write `python -m torch.distributed.run` in its place (before 1.10, `.launch`)"
    if name in ("conda", "mamba", "activate"):
        return ("load it in the script: `source CONDA_FOLDER/etc/profile.d/conda.sh`, or `module load` on a cluster",)
    if name in ("source", "[[", "pushd", "function"):
        return ("`sh` lacks this: run the script with `bash`",)
    if name == "module":
        return ("start the script with `#!/bin/bash -l`; off a cluster, delete its `module` lines",)
    if re.fullmatch(r"(?i:python|pip)[\d.]*", name):
        return activate, "or use the name that Python has here: `python3`, `python3 -m pip`, or `py` on Windows"
    if name.endswith(".sh"):
        return ("a shell does not look in the working directory: start the script with `bash` and its path",)
    if distribution := _LAUNCHERS.get(name) or _TOOLS.get(name):
        return activate, Fix("or install it", f"python -m pip install {distribution}")
    return ("install it with the system's package manager or conda, and add its folder to `PATH`",)


@on(
    "^M: bad interpreter",
    "syntax error near unexpected token `$'{...20}r''",
    *(LinePattern(ending, f"^{ending}") for ending in _NOT_FOUND),  # the return has overwritten the line's start
    "set: pipefail{...2}: invalid option name",
)
def windows_line_ends(hit: Hit) -> Diagnosis | None:
    script = re.search(r"[\w./-]{1,200}\.sh\b", hit.message)
    path = commands.safe_name(script and script[0], "") or "SCRIPT.sh"
    message = "the script has Windows line ends, which the shell takes for part of each command"
    return complaint(hit, CommandNotFound.certain(message, Fix("convert it", f"sed -i 's/\\r$//' {path}")))


@on("has not been properly configured to use 'conda activate'", "Run 'conda init' before 'conda activate'")
def conda_not_loaded(hit: Hit) -> Diagnosis | None:
    diagnosis = CommandNotFound.certain(
        "`conda activate` is not set up in this shell, so the script went on outside its environment",
        'put `eval "$(conda shell.bash hook)"` before it',
    )
    return complaint(hit, diagnosis)


@on_unknown
def said_to_be_missing(hit: Hit) -> Diagnosis | None:
    """Packages that wrap a program look for it first."""
    text = hit.error.opening if hit.error else ""
    program = re.search(_PROGRAMS, text)
    absent = re.search(_SAYS_ABSENT, text)
    return (
        missing_command(hit, program[0].lower())
        if program and absent and not re.search("(?i)module|pip install", text)
        else None
    )


@on(
    LinePattern("Bad substitution", r"\.sh: \d{1,6}: (?:\S{1,200}: )?Bad substitution"),
    LinePattern("Syntax error: ", r'\.sh: \d{1,6}: (?:\S{1,200}: )?Syntax error: (?:"\(" unexpected|Bad for loop)'),
    LinePattern(".sh: Permission denied", r"sh: (?:line \d{1,6}: )?\S{1,200}\.sh: Permission denied"),
)
def not_run_by_bash(hit: Hit) -> Diagnosis | None:
    message = (
        "the script is not executable" if "denied" in hit.message else "`sh` ran a script that is written for bash"
    )
    return complaint(hit, ScriptNotRunnable.likely(message, "start it with `bash` and its path"))


@on(
    *(LinePattern(ending, rf": (?:line )?\d{{1,6}}: (?:import|from){ending}") for ending in _NOT_FOUND),
    LinePattern("from: can't read", r"^from: can't read /var/mail/"),  # the mail tool of that name
    LinePattern("error/import.c", r"^import(?:-im\S{1,12})?: .{1,200} @ error/import\.c"),  # ImageMagick's `import`
    LinePattern(".py: line", r"\.py: line \d{1,6}: syntax error near unexpected token"),
    LinePattern("Syntax error: ", r"\.py: \d{1,6}: (?:\S{1,200}: )?Syntax error: "),
)
def python_run_by_a_shell(hit: Hit) -> Diagnosis | None:
    diagnosis = WrongInterpreter.certain(
        "a shell ran this Python file, and took its lines for commands",
        "start it with `python`, or make `#!/usr/bin/env python3` its first line",
    )
    return complaint(hit, diagnosis.explaining(CommandNotFound), Standing.WEAK)


@on(LinePattern("bad interpreter", r": (?P<path>[^\s^]{1,400}): bad interpreter"), "No Python at '{path:text}")
def interpreter_is_gone(hit: Hit) -> Diagnosis | None:
    diagnosis = WrongInterpreter.likely(
        "this command or environment was made for a Python that is no longer at that path, or whose path has a space",
        "make the environment anew, or start the script through the interpreter: `python -m ...`",
    )
    return complaint(hit, diagnosis, Standing.WEAK)


@on(*_NO_CLUSTER)
def no_slurm(hit: Hit) -> Diagnosis | None:
    message = "Slurm's commands are installed, but no Slurm cluster answers on this machine"
    return complaint(hit, CommandNotFound.likely(message, _WITHOUT_SLURM), Standing.WEAK)


@on(
    "{Batch job submission failed|Unable to allocate resources}: {Invalid|Requested|Job violates|Node count|More proc}",
    "error: {invalid partition specified|Invalid generic resource|Memory specification can not be satisfied}",
    "Unable to create step for job {job:int}: {Invalid|Requested|More proc|Memory}",
    "{sbatch|salloc}: {error:|unrecognized option}",  # sites add refusals in words of their own
)
def rejected(hit: Hit) -> Diagnosis | None:
    if hit.case.said(*_NO_CLUSTER, "sbatch: error: Unable to open file", "Socket timed out on send"):
        return None
    diagnosis = JobRejected.certain(
        "Slurm refuses the job's options, or has no such partition, account or resources for this user",
        Fix("set `--partition`, `--account`, `--gres` and `--time` to what this cluster has", "sinfo -o '%P %G %m %l'"),
    )
    return complaint(hit, diagnosis, Standing.WEAK)
