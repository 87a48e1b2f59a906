"""Packages that are not installed. A name enters a command only if something other than an import vouches for it."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.catalogue.packages.mismatch import moving, upgrade
from torchtriage.catalogue.stack.extensions import never_built
from torchtriage.catalogue.stack.installing import either
from torchtriage.engine import commands, invocation
from torchtriage.engine.naming import short_path
from torchtriage.knowledge.packages import is_compiled, is_extension
from torchtriage.knowledge.releases import companion_for
from torchtriage.model.diagnosis import Advice, Diagnosis
from torchtriage.model.report import Fix

if TYPE_CHECKING:
    from packaging.requirements import Requirement

    from torchtriage.packages.parties import Package, Parties

_SHIP_WHEELS = ("bitsandbytes", "xformers", "vllm")
_ISOLATED_BUILD = r"pip-(?:build-env|req-build|install)-|Getting requirements to build \w+ did not run|/uv/builds-v\d"
_NEEDED_TO_BUILD = ("torch", "numpy", "Cython", "packaging", "pkg_resources", "psutil")
_FLAG = r"(?i)assert (?:has_(\w+)|(?:is_)?(\w+?)_(?:available|installed)(?:\(\))?)"
# What projects import from extensions inside `try`.
_GUARDED = {"flash_attn": r"flash_attn_\w+", "mamba_ssm": r"selective_scan_fn|mamba_inner_fn", "tinycudann": "tcnn"}
_STANDS_IN = r"\b(flash_attn\w{0,40})\(|\bamp\.(?:initialize|scale_loss)"
_PARENTS = 3  # folders above the script in which the project's root may be


class PackageMissing(Diagnosis, id="package-missing"):
    """A package is not installed, or not built, for the interpreter that ran.

    Each environment has its own packages, and a bare `pip` may belong to another. A distribution's name often differs
    from the import's: `cv2` is `opencv-python`. A project's own modules are found only from its root.
    Fix: Install it with that interpreter's `python -m pip`. For a clone, use `pip install -e .` or PYTHONPATH.
    """

    of_any_framework = True


def absent(error: Error, module: str, caller: Package | None) -> Diagnosis:
    """Return the diagnosis for a top-level module that was not found."""
    parties, top = error.parties, module.partition(".")[0]
    where = f" for {parties.interpreter}" if parties.interpreter else " for the interpreter that ran"
    package = parties.package(module)
    if error.hit.case.logged(_ISOLATED_BUILD) and not parties.installed and top in _NEEDED_TO_BUILD:
        return PackageMissing.certain(
            f"the package's build imports {top}, which the environment that pip builds in lacks",
            f"install {package.name} first, then repeat the install with `--no-build-isolation`",
        ).explaining(text="subprocess|build|metadata")
    if root := _project_root(error, top, package.is_known):
        return PackageMissing.likely(f"the project's own `{top}` is not on Python's path", *_on_the_path(error, root))
    if unusual := special(parties, top):
        return PackageMissing.certain(f"`{top}` is not installed{where}", unusual)
    if is_compiled(top) and not package.is_known:
        return never_built(top)
    wanted = _declared(error, package, caller)
    if wanted is None and not package.is_known:
        return PackageMissing.likely(f"no module `{module}` is installed{where}", *_without_a_name(error, top, caller))
    name = wanted.name if wanted else package.name
    provides = f", which provides `{top}`," if name.replace("-", "_") != top.lower() else ""
    needed = f"; {caller} needs it" if caller else ""
    fixes = [installing(error.parties, replace(package, name=name, is_known=True), wanted, caller)]
    if caller and not (wanted and not wanted.marker):
        fixes.append(upgrade(error.parties, caller))  # it should have declared this, or done without
    return PackageMissing.certain(f"{name}{provides} is not installed{where}{needed}", *either(*fixes))


def namesake(parties: Parties, package: Package) -> Diagnosis | None:
    """Return the diagnosis if somebody installed the import's name, which on the index is another project's."""
    from torchtriage.knowledge.ecosystem import distributions_of

    meant = distributions_of(package.module)
    is_guessed = package.distribution and package.distribution.from_index and package.name == package.module.lower()
    if not (is_guessed and meant) or package.name in meant:
        return None
    fix = parties.install(f"replace it with {meant[0]}", meant[0])
    return PackageMissing.likely(
        f"the usual `{package.module}` is {meant[0]}'s, and the installed {package} is another project",
        Fix(fix.text, f"{parties.uninstall(package.name)} && {fix.command}"),
    )


def special(parties: Parties, module: str) -> Fix | None:
    """Return the way to a module that its name on the index does not give."""
    from torchtriage.knowledge import ecosystem

    way = ecosystem.special(module, "windows" if parties.windows else "linux")
    if way is None or way.install is None:
        return Fix(way.note) if way else None
    return parties.install(way.note, *["--no-build-isolation"] * way.is_built, way.install, keep=module != "distutils")


def required(parties: Parties, requirement: Requirement, caller: Package) -> Diagnosis:
    fix = installing(parties, parties.named(requirement.name), requirement, caller)
    return PackageMissing.certain(f"{caller} requires {requirement.name}, which is not installed", fix)


def installing(parties: Parties, package: Package, wanted: Requirement | None, caller: Package | None) -> Advice:
    name = package.name
    torch = parties.present.versions.get("torch")
    if name in ("torchvision", "torchaudio") and torch and (version := companion_for(name, torch.partition("+")[0])):  # type: ignore[arg-type]
        tag = re.fullmatch(r"cpu|cu\d+|rocm[\d.]+", torch.partition("+")[2])
        index = ["--extra-index-url", f"https://download.pytorch.org/whl/{tag[0]}"] if tag else []
        return parties.install(f"install the {name} for torch {torch}", f"{name}=={version}", *index)
    if name in TORCH:
        return commands.env(
            f"activate the environment that has {name}, or `pip install {name}` in the build for this machine"
        )
    if unusual := special(parties, package.module):
        return unusual
    if name == "opencv-python" and parties.installed and not (wanted or parties.has_screen):
        name = "opencv-python-headless"  # the other needs libGL, which a server often lacks
    if not (wanted and (wanted.specifier or wanted.extras)) and (moves := parties.moves_to_add(package, caller)):
        return moving(parties, moves, None)
    words = [parties.combined(wanted) if wanted else name]
    if is_extension(name) and name not in _SHIP_WHEELS:
        return parties.install(f"install {name}, built against this torch", "--no-build-isolation", *words)
    return parties.install(f"install {name}", *words)


def _declared(error: Error, package: Package, caller: Package | None) -> Requirement | None:
    """Return the requirement by which the caller or the project asks for this package."""
    from torchtriage.knowledge.ecosystem import distributions_of

    plain = package.module.lower().replace("_", "-")
    names = (
        {package.name, *distributions_of(package.module)}
        if package.is_known
        else {plain, f"python-{plain}", f"py{plain}"}
    )
    listed = list(error.parties.project_requires.values())
    if caller and caller.distribution:
        listed += [*error.parties.present.requires[caller.name], *caller.distribution.requires]
    elif caller and caller.release:
        listed += caller.release.requires
    return next((one for one in listed if one.name in names and not one.url), None)


def _project_root(error: Error, top: str, is_known: bool) -> str | None:
    """Return the folder that holds the module, where the files or the traceback's paths show it."""
    folders = error.parties.own_folders
    above = [os.path.join(folder, *[os.pardir] * count) for folder in folders for count in range(_PARENTS)]
    for root in (os.path.normpath(os.path.join(one, inside)) for one in above for inside in ("", "src")):
        signs = ["/__init__.py"] if is_known or root not in folders else ["/__init__.py", ".py", "/"]
        if any(os.path.exists(os.path.join(root, top) + sign) for sign in signs):
            return root
    own = (frame.path for frame in error.frames if frame.package is None and not (folders or is_known))
    return next((path.rpartition(f"/{top}/")[0] for path in own if f"/{top}/" in path), None)


def _on_the_path(error: Error, root: str) -> list[Advice]:
    command = error.hit.case.log.origin.command
    path = f"PYTHONPATH={invocation.quoted([root])}${{PYTHONPATH:+:$PYTHONPATH}}"
    rerun = f"{path} {invocation.quoted(command)}" if command and not error.parties.windows else None
    return [Fix(f"put {short_path(root)} on PYTHONPATH", rerun), "or install the project with `pip install -e .`"]


def _without_a_name(error: Error, top: str, caller: Package | None) -> list[Advice]:
    from torchtriage.packages.parties import near

    installed = error.parties.installed
    modules = [name for one in installed.distributions.values() for name in one.modules] if installed else []
    meant = None if caller else near(top, [*modules, *TORCH, "transformers", "numpy", *sys.stdlib_module_names])
    source = f"{caller.name}'s" if caller else "the project's"
    return [
        f"if you mean `{meant}`, correct the spelling" if meant else None,
        f"install the distribution that {source} requirements name for it, with `python -m pip install` in that "
        "environment; one that merely has the import's name may be a stranger's",
        f"or upgrade {caller.name}" if caller else None,
        "if it comes from a clone or a submodule, build it there with `pip install -e .`, or put that folder on "
        "PYTHONPATH",
    ]


def after_a_guarded_import(error: Error) -> Diagnosis | None:
    """Return the diagnosis where an import failed inside `try`, and a later line needs its name or asserts its flag."""
    code = error.frames[-1].code if error.frames else ""
    if unset := error.says(r"^name (\w+) is not defined"):
        name = unset[1]
        if is_compiled(name) and (f"{name}." in code if code else re.fullmatch(r"(?!use|is|has|no|to)\w+_cuda", name)):
            return never_built(name)
    elif error.says("^NoneType object") and (used := re.search(_STANDS_IN, code)):
        name = used[1] or "apex"
    elif error.type in ("AssertionError", "") and not error.words and (flag := re.fullmatch(_FLAG, code)):
        name = (flag[1] or flag[2]).lower()
    else:
        return None
    package = error.parties.package(next((home for home, names in _GUARDED.items() if re.fullmatch(names, name)), name))
    if not (is_extension(package.name) or (package.history and error.type != "NameError")):
        return None
    if package.distribution or package.name in (*TORCH, "python"):
        return None
    return PackageMissing.likely(
        f"the code needs {package.name}, whose import failed earlier inside `try`",
        installing(error.parties, package, None, None) if package.is_known else special(error.parties, package.module),
        f"if it is installed, `import {package.module}` shows why it does not load",
    )


def part_absent(module: str) -> Diagnosis:
    """Return the diagnosis for a submodule of a package of which nothing else is known."""
    top = module.partition(".")[0]
    return PackageMissing.likely(
        f"a `{top}` was found, but without `{module}`",
        "if the project is a clone, run `pip install -e .` in it, which also builds its generated modules",
        f"otherwise install the version of {top} that the project names: upgrade it if the code is newer",
        f"`print({top}.__path__)` shows whether an unrelated package or another folder of that name was found first",
    )


def not_built(parties: Parties, module: str) -> Diagnosis:
    complete = "use a complete Python, such as conda's or uv's, or add the system's package for that module"
    message = f"this Python was built or packaged without `{module}`"
    return PackageMissing.likely(message, *either(special(parties, module), complete))
