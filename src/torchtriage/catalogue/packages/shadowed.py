"""A local file with a package's name, and the reverse."""

from __future__ import annotations

import os
import re
import sys
from itertools import pairwise

from torchtriage.catalogue.packages.evidence import Error
from torchtriage.engine.naming import short_path
from torchtriage.model.diagnosis import Diagnosis
from torchtriage.model.report import Fix

_TRIPS = ("AttributeError", "ImportError", "SyntaxError")  # how old code fails on a later Python
_FROM_ITS_SOURCE = r"has loaded the torch/_C folder|Python from the parent directory|from its source (?:directory|tree)"


class PackageShadowed(Diagnosis, id="package-shadowed"):
    """A local file or folder hides a package.

    Python looks in the script's folder first, so a `tokenizers.py` or `random.py` there is imported in place of the
    real one, by every library too. A local folder without `__init__.py` loses to an installed package instead.
    Fix: Rename the file, or run from another folder.
    """

    of_any_framework = True

    @classmethod
    def by(cls, path: str, top: str, distribution: str | None = None) -> PackageShadowed:
        path = short_path(re.sub(r"[/\\]+__init__\.py$", "", path))
        hidden = (
            f"the standard library's `{top}`"
            if top in sys.stdlib_module_names
            else f"the package {distribution or top}"
        )
        return cls.certain(f"{path} shadows {hidden}", f"rename {path}, and change the imports that mean it")


def shadowed(error: Error, module: str) -> Diagnosis | None:
    """Return the diagnosis if a module lacks something because another of its name was imported."""
    from torchtriage.packages.installed import find_module

    parties, (top, _, rest) = error.parties, module.partition(".")
    shown = error.says(r"(?:\(|\bfrom |renaming )((?:[A-Za-z]:|[/.~])[^()]{0,400}?\.py)\b")
    path = shown[1] if shown else next((one.file for one in error.frames if _is_file_for(top, one.file)), "")
    local = find_module(top, parties.own_folders[:1])
    package = parties.package(top)
    if parties.installed:
        real = parties.installed.find(top)
        if local and real and not os.path.samefile(local, real):
            if os.path.isfile(local):
                return PackageShadowed.by(local, top, package.name)
            if os.path.isfile(real) and rest and find_module(rest, [local]):
                return hiding_the_project(top)
        return None
    installed_there = re.search(r"-packages|[/\\][Ll]ib(?:64)?[/\\](?:python[\d.]+[/\\])?\w+\.py", path)
    # A script that imports its own name meets itself, half run.
    meets_itself = error.says("partially initialized") and all(_is_file_for(top, one.file) for one in error.frames[:2])
    if _is_file_for(top, path) and not installed_there and (package.is_known or package.version or meets_itself):
        return PackageShadowed.by(path, top, package.name).hedged()
    is_a_folder = re.search(rf"[/\\]{top}[/\\]+__init__\.py$", path) and not installed_there
    library = error.frames and error.frames[-1].package not in (None, "python", top)
    if is_a_folder and library and package.is_known and top[:4] not in path.lower().rpartition(top)[0][-40:]:
        return PackageShadowed.by(path, top, package.name).hedged()  # a library means the package, and this is no clone
    if error.says(rf"; {top} is not a package"):
        return PackageShadowed.by(f"a {top}.py beside the script", top, package.name).hedged()
    return None


def _is_file_for(top: str, path: str) -> bool:
    """A clone's own `wandb/wandb.py` is no rival of `wandb`."""
    *folders, name = re.split(r"[/\\]+", path)
    return name == f"{top}.py" and top not in folders


def by_its_file(error: Error) -> Diagnosis | None:
    """Return the diagnosis where the failing file bears the name of a standard module, or imports its own name."""
    path = error.frames[-1].path if error.frames else ""
    backport = re.search(r"-packages/(\w+)(?:/__init__)?\.py$", path)
    is_needed = "/python3.6/" in path and backport and backport[1] in ("dataclasses", "contextvars")
    if backport and backport[1] in sys.stdlib_module_names and error.type in _TRIPS and not is_needed:
        name = "enum34" if backport[1] == "enum" else backport[1]
        fix = Fix(f"uninstall {name}", error.parties.uninstall(name))
        return PackageShadowed.certain(f"an obsolete backport hides the standard library's `{backport[1]}`", fix)
    for importing, imported in pairwise(error.frames[-2:]):
        top = os.path.splitext(os.path.basename(imported.path))[0]
        is_lone = imported.package == top and imported.path.endswith(f"-packages/{top}.py")
        wants_a_package = re.match(rf"(?:import|from) {re.escape(top)}\.", importing.code)
        if is_lone and not importing.package and wants_a_package and error.type == "SyntaxError":
            return PackageShadowed.likely(
                f"the code imports a package `{top}`, and an unrelated {top}.py that is installed hides it",
                Fix("uninstall that", error.parties.uninstall(error.parties.package(top).name)),
                f"then install the project's own `{top}`, with `pip install -e .` in its clone",
            )
        is_own = not imported.package and imported.function == "<module>" and error.type == "ImportError"
        if (
            is_own
            and re.match(rf"(?:import|from) {re.escape(top)}\b", importing.code)
            and importing.file == imported.file
        ):
            return PackageShadowed.by(imported.file, top)
    return None


def source_tree(error: Error) -> Diagnosis | None:
    """Return the diagnosis where a package has noticed that it was imported from its own checkout."""
    if not error.says(_FROM_ITS_SOURCE):
        return None
    message = "the package was imported from its source folder, which hides the installed one"
    return PackageShadowed.certain(message, "run from another directory, or rename the clone")


def hiding_the_project(top: str) -> Diagnosis:
    return PackageShadowed.likely(
        f"the installed package `{top}` shadows the project's own folder of that name",
        f"add an empty {top}/__init__.py, and put the project's root first on PYTHONPATH",
        "or rename the folder",
    )


def hiding_a_folder(top: str, module: str) -> Diagnosis:
    return PackageShadowed.likely(
        f"a `{top}` was found, but it has no `{module}`, so another one of that name may hide the project's",
        f"see which it is with `print({top}.__path__)`, and put the project's root first on PYTHONPATH",
        f"if it is the project's, the checkout is incomplete, or `{module}` has moved in this version",
    )


def bare_folder(module: str) -> Diagnosis:
    return PackageShadowed.likely(
        f"`{module}` was found only as a folder without __init__.py, which imports as an empty namespace package",
        f"if a clone or another folder named {module.partition('.')[0]} lies beside the script or in the working "
        "folder, rename it or run from elsewhere",
        "if it is the project's own, the checkout is incomplete: clone it again, with its submodules",
        "otherwise uninstall the package, delete what is left of its folder, and reinstall it",
    )


def without_its_file(full: str) -> Diagnosis:
    top = full.partition(".")[0]
    return PackageShadowed.likely(
        f"every `{top}` has `{full}`, so a file or a folder of that name was imported in its place",
        f"`print({top})` shows which: rename it",
        f"if it is only a folder, `{top}` is not installed for this interpreter",
    )
