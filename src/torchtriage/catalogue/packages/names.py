"""A module, or a name in one, that was not found: which of this family's causes it is."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING

from torchtriage.catalogue.packages import broken, interpreter, mismatch, missing, overrides, shadowed
from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.catalogue.packages.mismatch import PackageVersionMismatch, who
from torchtriage.catalogue.stack.extensions import never_built
from torchtriage.catalogue.stack.installing import either
from torchtriage.knowledge.packages import is_compiled, is_extension
from torchtriage.knowledge.versions import is_older, minor_of, numbers
from torchtriage.model.diagnosis import Diagnosis, Unrecognized

if TYPE_CHECKING:
    from torchtriage.packages.parties import Package

_MODULE, _NAME = r"(?P<module>\w+(?:\.\w+)*)", r"(?P<name>\w+)"
_WORDINGS = (
    rf"[Nn]o module named {_MODULE}\b(?!-)",
    rf"cannot import name {_NAME}(?: from (?:partially initialized module )?{_MODULE})?",
    rf"\bmodule (?!object ){_MODULE} (?:from .{{1,400}}? )?has no attribute {_NAME}",
    rf"^(?P<module>[a-z]\w*(?:\.[a-z]\w*)+) has no attribute {_NAME}",
    rf"^No {_MODULE} attribute {_NAME}",
    rf"^(?P<module>np)\.{_NAME} was removed in the NumPy",
    rf"^(?P<module>pydantic):{_NAME} has been removed in V2",
    rf"^{_NAME} has been moved to the (?P<module>pydantic)-settings package",
)
_PICKLED = rf"^Cant get attribute {_NAME} on <module {_MODULE} from \S+-packages"
# Of packages without a history: what nearly every program calls first.
_IN_EVERY_RELEASE = (
    "wandb.init", "evaluate.load", "onnxruntime.InferenceSession", "cv2.imread", "cv2.__version__", "cv2.VideoCapture",
    "clip.load", "whisper.load_model", "ffmpeg.input", "ffmpeg.probe",
)  # fmt: skip
# Submodules, the parts of Megatron that its wheel leaves out, and what a build writes.
_OF_A_CLONE = r"^(?:third_?party|externals?|submodules|vendor|megatron)\.|\._?version$"
_ITS_FILE = r"\((?:[A-Za-z]:|[/.~]).*\.py\b"
_HOSTS_MODULES = ("modules", "comfy", "comfy_extras", "nodes", "folder_paths", "server", "execution", "ldm", "sgm")
# Many projects have folders of these names.
_USUAL_FOLDERS = (
    "utils", "util", "models", "model", "data", "dataset", "src", "lib", "libs", "core", "common", "config", "configs",
    "tools", "scripts", "modules", "networks", "layers", "options", "tests", "examples",
)  # fmt: skip


def lacking(error: Error) -> Diagnosis | None:
    """Return the diagnosis for a missing module, or a missing name in a module."""
    if pickled := error.says(_PICKLED):
        return of_name(error, pickled["module"], pickled["name"], None)
    if folder := error.says(r"No module named (\w+-[\w-]+)"):
        return _imported_by_its_folder(folder[1])
    said = next(filter(None, map(error.says, _WORDINGS)), None)
    if said is None:
        return _refused_by_a_module(error)
    module, name = said["module"], said.groupdict().get("name")
    frame = error.frame_using(name or module.rpartition(".")[2])
    imported = frame and re.match(r"(?:from|import) (\w+(?:\.\w+)*)", frame.code)
    if imported and (not module or (not name and "." not in module and imported[1].startswith(f"{module}."))):
        module = imported[1] if name or error.parties.package(imported[1]).is_known else module  # a namespace
    if not module:
        return never_built(name) if name and is_compiled(name) else None
    module = "numpy" if module == "np" else module
    is_python_2 = error.type == "ImportError" and "named '" not in error.message  # it names the whole of the import
    is_absent = not name and ("." not in said["module"] or is_python_2)
    caller = error.parties.owner(frame)
    if caller and frame and not frame.package and caller.module == module.partition(".")[0]:
        caller = None  # a clone lacks what its build generates
    if caller and frame and caller.name == "torch" and frame.code and module.partition(".")[0] not in frame.code:
        caller = None  # the paste has left out the frames below it
    if wrapper := error.says(r"^Failed to import (\w+)\."):  # a lazy import, whose own traceback was left out
        caller = error.parties.package(wrapper[1])
    return of_name(error, module, name, caller, is_absent)


def _imported_by_its_folder(name: str) -> Diagnosis:
    return Unrecognized.certain(
        f"`{name}` cannot stand in an `import` statement, so the code imports a folder by that name",
        "if it is a plug-in, its folder needs exactly that name, in the same case, and its parent on `sys.path`",
        "if it is a distribution's name, import its module instead",
    )


def _refused_by_a_module(error: Error) -> Diagnosis | None:
    """Return the mismatch where a package's own `__getattr__` says, in words of its own, that a name has gone."""
    frame, said = error.frames[-1] if error.frames else None, error.says(r"^\w+")
    inside = frame and frame.function == "__getattr__" and re.search(r"-packages/([\w/]+)/__init__\.py$", frame.path)
    if not (inside and said and error.type == "AttributeError"):
        return None
    module = inside[1].replace("/", ".")
    callee, full = error.parties.package(module), f"{module}.{said[0]}"
    good = callee.history and callee.history.having(full)
    return _skew(error, full, callee, error.caller_of(callee)) if good and callee.release not in good else None


def of_name(
    error: Error, module: str, name: str | None, caller: Package | None, is_absent: bool = False
) -> Diagnosis | None:
    from torchtriage.knowledge.ecosystem import distributions_of

    parties, top = error.parties, module.partition(".")[0]
    full, callee = f"{module}.{name}" if name else module, parties.package(module)
    if not is_absent and (hidden := shadowed.shadowed(error, module)):
        return hidden
    if top in TORCH and not is_absent:
        return _of_torch(error, full, callee, caller)
    if damaged := broken.damaged(error, module):
        return damaged
    is_standard = callee.name == "python" or top in sys.stdlib_module_names
    if (is_absent or is_standard) and not caller and (dated := interpreter.for_python_2(full)):
        return dated
    if is_standard:
        return _in_python(error, full, caller)
    if namesake := missing.namesake(parties, callee):
        return namesake
    if is_absent or (not name and callee.is_known and not parties.package(top).is_known and not callee.distribution):
        return _absent(error, module, callee, caller)
    if (is_compiled(full) or "._ext." in full) and (
        error.type != "AttributeError" or (is_extension(top) and full.endswith("_cuda"))
    ):
        return never_built(full)
    if error.says(r"\(unknown location\)"):
        if (caller and caller.module == top) or callee.distribution or (callee.is_known and module != top):
            return broken.inconsistent(error, callee, f"the folder of `{module}` has no __init__.py")
        return shadowed.bare_folder(module)
    if caller and caller.module == top:
        if error.says("partially initialized") and not (parties.in_notebook or len(distributions_of(top)) > 1):
            return None  # something else has failed first, or imports it in a circle
        return broken.inconsistent(error, callee, f"{callee} lacks its own `{full}`")
    if error.says("partially initialized") and not error.says("-packages") and not error.frames[-1:]:
        return None
    if callee.history and (found := _by_history(error, full, callee, caller)):
        return found
    return _without_history(error, module, name, callee, caller)


def _of_torch(error: Error, full: str, torch: Package, caller: Package | None) -> Diagnosis | None:
    """torch's public names have their own table. Packages also import private ones, which come and go."""
    if full in ("torch.version", "torch.__version__", "torch.Tensor") and not error.says("partially initialized"):
        return broken.inconsistent(error, torch, f"every torch has `{full}`")
    if caller is None or caller.name in TORCH or error.says("partially initialized") or full.count(".") < 2:
        return None
    return PackageVersionMismatch.likely(
        f"{caller} uses `{full}`, which the installed {torch} lacks",
        mismatch.upgrade(error.parties, caller),
        f"or, if it is the newer of the two, upgrade {torch.name} or install an older {caller.name}",
    )


def _absent(error: Error, module: str, callee: Package, caller: Package | None) -> Diagnosis:
    good = callee.history.having(module) if callee.history else None
    if (
        good
        and callee.history
        and (callee.release not in good if callee.version else callee.history.releases[-1] not in good)
    ):
        return _skew(error, module, callee, caller)
    absent, elsewhere = missing.absent(error, module, caller), interpreter.elsewhere(error, module)
    return elsewhere.advising(*either(*elsewhere.fixes, *absent.fixes[:1])[1:]) if elsewhere else absent


def _skew(error: Error, full: str, callee: Package, caller: Package | None) -> Diagnosis:
    assert callee.history
    good, moved = callee.history.having(full) or (), callee.history.moved_to(full)
    edit = f"use `{moved.removeprefix('builtins.')}` instead" if moved else None
    if edit is None and callee.history.releases[-1] not in good:
        edit = f"edit the code to do without `{full}`"
    return mismatch.dated(error, f"{who(caller)} uses `{full}`, which is only in {{when}}", callee, good, caller, edit)


def _by_history(error: Error, full: str, callee: Package, caller: Package | None) -> Diagnosis | None:
    assert callee.history
    good, releases = callee.history.having(full), callee.history.releases
    if good is None:
        return None
    if not good:
        return None if caller else _never_there(error, full, callee)
    is_there = callee.release in good or not caller  # a library would have imported it, where that is needed
    if error.type == "AttributeError" and callee.history.is_module(full) and releases[-1] in good and is_there:
        return Unrecognized.certain(f"`{full}` is a module, which has not been imported", f"add `import {full}`")
    # A patch release that was not surveyed may differ from the last of its series.
    is_surveyed = callee.distribution and callee.version in [one.version for one in good]
    if is_surveyed or (len(good) == len(releases) and callee.release):
        if error.says("partially initialized"):
            return None
        return broken.inconsistent(error, callee, f"{callee} should have `{full}`")
    if len(good) == len(releases):
        return None if callee.version else broken.inconsistent(error, callee, f"every {callee.name} has `{full}`")
    return _skew(error, full, callee, caller)


def _never_there(error: Error, full: str, callee: Package) -> Diagnosis | None:
    assert callee.history
    if meant := callee.history.nearest(full):
        return typo(full, meant, f"no release of {callee.name} has")
    if callee.module == "datasets":  # many projects have a folder of that name
        return shadowed.hiding_the_project(callee.module)
    return PackageVersionMismatch.likely(
        f"the code uses `{full}`, which no known release of {callee.name} has",
        f"if the project comes with its own fork or a patched copy of {callee.name}, install that",
        "otherwise check the name, or whether it is newer than torchtriage's data",
    )


def typo(name: str, meant: str, lead: str) -> Diagnosis:
    return Unrecognized.certain(f"{lead} `{name}`, so it looks like a typo", f"write `{meant}`")


def _without_history(
    error: Error, module: str, name: str | None, callee: Package, caller: Package | None
) -> Diagnosis | None:
    parties, full = error.parties, f"{module}.{name}" if name else module
    if full in _IN_EVERY_RELEASE and not parties.installed:
        return _not_the_package(error, full, callee)
    is_inside = any(f"/{callee.module}/" in f"/{frame.path}" for frame in error.frames[-1:])
    if is_inside and not (name or caller or parties.installed):
        return missing.part_absent(module)  # a clone lacks a module of its own
    is_installed = _is_installed(error, callee)
    if not is_installed and (extends := overrides.plug_in(error, f"`{full}`")):
        return extends if callee.module in _HOSTS_MODULES else None
    if not is_installed and (parties.installed or error.says(_ITS_FILE)):
        return None  # the program's own module
    if not caller and (meant := _meant(error, full)):
        return typo(full, meant, f"{callee} has no")
    skew = mismatch.undated(error, f"{who(caller)} uses `{full}`, which the installed {callee} lacks", callee, caller)
    if callee.is_known and not (callee.version or callee.name.replace("-", "_") == callee.module.lower()):
        skew = skew.advising(f"if you installed `{callee.module}` by that name, replace it with {callee.name}")
    if caller or is_installed:
        return skew
    # Nothing shows whether the module is a package's or the project's.
    if callee.module in _USUAL_FOLDERS:
        return None if name else shadowed.hiding_a_folder(callee.module, full)
    if not name and re.search(_OF_A_CLONE, module):
        return missing.part_absent(module)
    if name and error.frames and not (error.type == "ImportError" and "." in module and not is_inside):
        return None
    if name and "." in module:
        return skew  # a namesake or an unbuilt clone would hardly have the submodule
    return Unrecognized.undecided(
        f"`{callee.module}` was found, but without `{full}`",
        f"`print({callee.module}.__path__)` shows whether it is an installed release, a clone or a namesake",
        PackageVersionMismatch.possibly("it may be another version than the project names", *skew.fixes[:1]),
        missing.PackageMissing.possibly("a clone may be incomplete or not built", "run `pip install -e .` in it"),
    )


def _not_the_package(error: Error, full: str, package: Package) -> Diagnosis:
    """Return the diagnosis where a module lacks the very thing that it is imported for."""
    from torchtriage.knowledge.ecosystem import distributions_of

    if len(distributions_of(package.module)) > 1:
        return broken.inconsistent(error, package, f"every {package.name} has `{full}`")
    if package.name == package.module and package.is_known:
        return shadowed.without_its_file(full)
    right = missing.special(error.parties, package.module) or missing.installing(error.parties, package, None, None)
    return missing.PackageMissing.likely(
        f"this `{package.module}` has no `{full}`, so it is an unrelated package or a local file of that name",
        f"uninstall `{package.module}`, or rename the file",
        right,
    )


def undefined(error: Error) -> Diagnosis | None:
    """Return the mismatch where a library uses a name that it imports only if another package is recent enough."""
    said, parties = error.says(r"^name (\w+) is not defined"), error.parties
    library = error.raiser if said else None
    if not (said and library and library.history):
        return None
    wanted = library.release or library.history.releases[-1]
    others = (parties.named(one.name) for one in (*wanted.requires, *wanted.supports))
    home = next((one for one in others if one.history and one.history.named(said[1])), None)
    if home is None:
        return None
    if parties.installed and not home.distribution:
        return missing.absent(error, home.module, library)
    message = f"{library} needs `{said[1]}` of {home.name}, which is too old or not installed"
    return PackageVersionMismatch.likely(message, mismatch.upgrade(parties, home))


def _is_installed(error: Error, package: Package) -> bool:
    if error.parties.installed:
        return package.distribution is not None
    in_a_site = error.says("-packages") or any(frame.package == package.module for frame in error.frames)
    return bool(in_a_site or package.is_known or package.version or is_extension(package.module))


def _meant(error: Error, full: str) -> str | None:
    """Return the name that the module's own file, or Python's hint, suggests."""
    from torchtriage.packages.parties import near

    owner, _, last = full.rpartition(".")
    hinted = error.says(r"Did you mean: (\w+)")
    meant = error.parties.near_name(owner, last) or (hinted and near(last, [hinted[1]]))
    return f"{owner}.{meant}" if meant else None


def _in_python(error: Error, full: str, caller: Package | None) -> Diagnosis | None:
    from torchtriage.knowledge.ecosystem import history

    known, python = history("python"), error.parties.python
    good = known and known.having(full)
    if known and good == () and not caller and (meant := known.nearest(full)):
        return typo(full, meant, "Python has no")
    # Python's own code asks only for what this system has; a program may ask Windows for `os.fork`.
    asks_itself = error.frames and error.frames[-1].package == "python" and error.says("^module ")
    if known and good and len(good) == len(known.releases) and asks_itself:
        return shadowed.without_its_file(full)
    if not (known and good) or len(good) == len(known.releases):
        return missing.not_built(error.parties, full) if re.fullmatch(r"_\w+|tkinter", full) else None
    first, last = good[0].series, good[-1].series
    if is_older(python, first) if python else good[-1] == known.releases[-1]:
        return interpreter.too_old(error, f"`{full}`", first)
    shim = missing.special(error.parties, full)
    if python and minor_of(python) <= numbers(last):
        return missing.not_built(error.parties, full) if shim else None
    moved = known.moved_to(full)
    other = mismatch.upgrade(error.parties, caller) if caller else f"use `{moved}` instead" if moved else "replace it"
    message = f"{who(caller)} uses `{full}`, which Python has only up to {last}"
    return PackageVersionMismatch.certain(message, *either(shim, other, f"use an environment with Python {last}"))
