"""Another Python than the one meant."""

from __future__ import annotations

import os
import re

from torchtriage.catalogue.packages.evidence import Error
from torchtriage.catalogue.packages.mismatch import PackageVersionMismatch, older, upgrade
from torchtriage.catalogue.stack.installing import either
from torchtriage.engine import invocation
from torchtriage.knowledge.versions import dotted, is_older, minor_of
from torchtriage.model.diagnosis import Diagnosis
from torchtriage.model.report import Fix

AS_MODULES = {
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
    "deepspeed": "deepspeed.launcher.runner",
    "pip": "pip",
    "pytest": "pytest",
}
_ONLY_IN_3 = r"""(?x)
      print\ ?\(.*\b(?:end|file|sep|flush)\ ?= | \bfile=sys\. | (?<![\w'"])f['"] | ^nonlocal\s
    | ^def\ .*\)\ ?-> | ^def\ \w+\([^=\#'"]*\w:\ ?\w | ^\w+:\ [\w.\[\],\ ]+\ =   # annotations
    | \*\*[^(),]+, | [\[{]\*\w | [\w)]\ @\ \w | ^[\w,\ ]{0,200}\*\w[\w,\ ]{0,200}=
"""
_FOR_ANOTHER_PYTHON = r"""(?x)
      ^No\ module\ named\ encodings$ | SRE\ module\ mismatch | module\ was\ compiled\ for\ Python
    | bad\ magic\ number\ in
    | undefined\ symbol:\ (?:PyCObject_|PyInt_|PyString_|_Py_ZeroStruct) | is\ an\ incompatible\ architecture
"""
_NEWER_SYNTAX = (
    (r"\w :=", "3.8"),
    (r"^match .+:$", "3.10"),
    (r"^except\*", "3.11"),
    (r"^(?:def|class) \w+\[|^type \w+ =", "3.12"),
)
_NEWER_TYPES = (
    (r"unsupported operand type\(s\) for \|: (?:type|_?\w*Alias|[\w.]*Meta|types\.GenericAlias) and ", "3.10"),
    (r"^(?:type|ABCMeta) object is not subscriptable", "3.9"),
)


class WrongInterpreter(Diagnosis, id="wrong-interpreter"):
    """The program ran under another Python than the one meant, or under a shell.

    The environment was not active, a launcher such as `torchrun` on PATH belongs to another one, `python` is Python 2,
    or the code needs a later Python.
    Fix: Name the interpreter, and start launchers through it: `python -m torch.distributed.run`.
    """

    of_any_framework = True


def elsewhere(error: Error, module: str) -> Diagnosis | None:
    """Return the diagnosis if a missing module is in another environment, which the user seems to mean."""
    from torchtriage.packages.installed import find_module

    parties, case = error.parties, error.hit.case
    if parties.environment:
        # With a shell script or a saved log, the environment may be only the usual one, and not the one that ran.
        for other in parties.environment.others:
            if (found := find_module(module, other.path)) and os.path.isfile(found):
                message = f"{parties.interpreter} ran the program, but `{module}` is installed for {other.interpreter}"
                return WrongInterpreter.likely(message, _rerun(error, other.interpreter))
        return None
    paths = [frame.path for each in case.log.errors[:5] for frame in each.frames]
    launcher = next(filter(None, (re.match(r"(?:.*/\.local|/usr(?:/local)?)/bin/(\w+)$", one) for one in paths)), None)
    means_another = case.reported(r"\bconda\b|\bv(?:irtual)?env\b|^\([\w.-]{1,40}\) \S") or "/envs/" in " ".join(paths)
    if not (launcher and launcher[1] in AS_MODULES and means_another):
        return None
    return WrongInterpreter.likely(
        f"{launcher[0]} lies outside of the environment, so it starts another Python, which lacks `{module}`",
        f"start it through the environment's interpreter: `python -m {AS_MODULES[launcher[1]]} ...`",
    )


def foreign_launcher(name: str, python: str) -> Diagnosis:
    message = f"the `{name}` on PATH runs {python}, and not this environment's Python"
    return WrongInterpreter.certain(message, f"start it as `python -m {AS_MODULES[name]}`")


def _rerun(error: Error, python: str) -> Fix:
    program, *arguments = error.hit.case.log.origin.command or ("",)
    name = os.path.basename(program)
    module = ["-m", AS_MODULES[name]] if name in AS_MODULES else []
    if not (module or name.startswith("python")):
        return Fix(f"activate that environment, or run the program with {python}")
    return Fix("run it with that interpreter", invocation.quoted([python, *module, *arguments]))


def too_old(error: Error, what: str, needed: str) -> Diagnosis:
    """Return the diagnosis for code that needs a later Python. A package has releases for the present one."""
    caller, python = error.parties.owner(error.frame_using("")), error.parties.python
    have = f", and this is {dotted(minor_of(python))}" if python else ""
    move = f"use an environment with Python {needed} or later"
    if caller is None:
        return WrongInterpreter.likely(f"{what} needs Python {needed}{have}", move)
    fixes = either(older(error.parties, caller, error.parties.package("sys")), move)
    return PackageVersionMismatch.likely(f"{caller} uses {what}, which needs Python {needed}{have}", *fixes)


def for_python_2(name: str) -> Diagnosis | None:
    """Return the diagnosis if only Python 2 had this name, which is a key of replacements.toml."""
    from torchtriage.knowledge.replacements import replacement

    row = replacement(name)
    if row is None or row.removed != "3.0" or row.package not in (None, "python"):
        return None
    successor = row.to or (row.call or "").partition("-> ")[2].replace("{self}", "d").replace("{key}", "key")
    edit = row.advice or f"use `{successor.removeprefix('builtins.')}`"
    return WrongInterpreter.likely(
        f"`{name.removeprefix('builtins.').lstrip('.')}` is Python 2's, and the interpreter is Python 3",
        f"{edit}, and port the rest with `torchtriage check --fix` or `2to3`",
    )


def language(error: Error) -> Diagnosis | None:
    """Return the diagnosis for syntax and annotations that this Python does not have."""
    python, code = error.hit.case.facts.stack.python, error.frames[-1].code if error.frames else ""
    is_syntax = error.type == "SyntaxError" and error.says("^invalid syntax")
    in_2 = is_syntax and re.search(_ONLY_IN_3, code) and (not python or is_older(python, "3.6")) and _parses(code)
    if error.type == "SyntaxError" and error.frames and error.frames[-1].file.endswith((".sh", ".bat")):
        return WrongInterpreter.certain(
            "Python was given a shell script", "start it with `bash`, or on Windows directly"
        )
    if error.says(_FOR_ANOTHER_PYTHON):
        return WrongInterpreter.likely(
            "this interpreter has loaded a module or a library that belongs to another Python",
            "unset PYTHONPATH and PYTHONHOME, which ROS and cluster modules set, and activate the environment again",
            "if it is installed in this environment, it supports only another Python version or architecture: use that",
        )
    if in_2 or error.says(r"^Non-ASCII character .{0,400} but no encoding declared|^only named arguments may follow"):
        return WrongInterpreter.likely(
            "this is Python 3 code, and the interpreter is Python 2" + " or older than 3.6" * ("print" not in code),
            "run it with python3, or activate the environment first",
        )
    if error.says(r"^Missing parentheses in call to (?:print|exec)"):
        if caller := error.raiser:
            return PackageVersionMismatch.likely(f"{caller} was written for Python 2", upgrade(error.parties, caller))
        return WrongInterpreter.likely("this is Python 2 code, and the interpreter is Python 3", "port it with `2to3`")
    old = error.says(r"^name (\w+) is not defined|^\w*[dD]ict object has no attribute (\w+)")
    is_own = not (error.frames and error.frames[-1].package)
    if old and is_own and (dated := for_python_2(f"builtins.{old[1]}" if old[1] else f".{old[2]}")):
        return dated
    if said := error.says(r"^mutable default <class (\w+)\.[\w.]+> for field \w+ is not allowed"):
        caller = error.parties.owner(error.frame_using(""))
        return PackageVersionMismatch.likely(
            f"{caller or 'the code'} gives a dataclass a `{said[1]}` object as a default, which Python 3.11 refuses",
            *either("use an environment with Python 3.10", upgrade(error.parties, caller) if caller else None),
            "or write that default as `field(default_factory=...)`",
        )
    if error.says(r"^future feature annotations is not defined"):
        return too_old(error, "`from __future__ import annotations`", "3.7")
    if error.says(r"^unsupported pickle protocol: 5"):
        return too_old(error, "pickle's protocol 5", "3.8")
    for pattern, needed in _NEWER_SYNTAX if is_syntax else ():
        if re.search(pattern, code) and error.parties.python and is_older(error.parties.python, needed):
            return too_old(error, "this syntax", needed)
    shown = code or error.hit.case.authors_text  # people paste the line without its frame
    for pattern, needed in _NEWER_TYPES if error.type == "TypeError" else ():
        annotates = needed != "3.9" or re.search(r"\b(?:list|dict|tuple|set|type|[A-Z]\w+)\[", shown)
        if error.says(pattern) and annotates and is_older(error.parties.python or "0", needed):
            return too_old(error, "this type annotation", needed)
    return None


def _parses(code: str) -> bool:
    """Return whether a line is right in today's Python, so that the fault is not in it."""
    import ast
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            opened = code.count("(") - code.count(")")  # it may be one line of a longer statement
            closed = "f(" * -opened + code + ")" * opened
            return bool(ast.parse(f"{code} pass" if code.endswith(":") else closed))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
