"""What packages say themselves about the packages that they need."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from torchtriage.catalogue.packages import interpreter, mismatch, missing, shadowed
from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.catalogue.packages.mismatch import PackageVersionMismatch, who
from torchtriage.catalogue.packages.missing import PackageMissing
from torchtriage.catalogue.stack.extensions import never_built
from torchtriage.catalogue.stack.installing import either
from torchtriage.engine import commands
from torchtriage.knowledge.versions import numbers
from torchtriage.model.diagnosis import Diagnosis
from torchtriage.model.report import Fix

if TYPE_CHECKING:
    from torchtriage.packages.parties import Package

_BOUND = r"(?:[<>]=?|[=!~]=) ?v?\d+(?:\.\d+)*(?:(?:rc|a|b|\.dev|\.post)\d+)?"
_NAME = r"[A-Za-z][\w-]*(?:\.[a-z]\w*)?"
_BOUNDED = rf"(?<![\w.-])({_NAME})(?:,? version)? ?\(?({_BOUND}(?:, ?{_BOUND})*)"
_AT_LEAST = (
    rf"(?:requires?|needs?|upgrade|update|install|version of) (?:the )?({_NAME}) (?:to )?(?:at least )?(?:version )?v?"
    r"(\d+\.[\d.]*\d)(?: or (?:higher|later|newer|above|greater)|\+)"
)
_AT_LEAST_OF = rf"version (\d+\.[\d.]*\d) or (?:higher|later|newer) of ({_NAME})"
_OUTDATED = (
    rf"(?i)\b(?:upgrad|updat)(?:e|ing) (?:your |the )?({_NAME})(?= version| package| or | to v?\d|[.,!]|$)",
    rf"(?i)\b(?:newer|latest|more recent) version of ({_NAME})",
    rf"(?i)\b({_NAME}) (?:version |installation )?(?:\S+ )?is (?:too old|outdated|out of date)",
)
_AT_MOST = rf"(?:requires?|needs?) ({_NAME}) (?:version )?v?(\d+)\.(\d+) or (?:less|lower|older|earlier|below)"
_PIP = rf"pip3? install ((?:(?:-U|--upgrade|-q) )*)({_NAME}(?:\[[\w,-]+\])?)(?![\w+:/-])( -U\b| --upgrade)?"
_ASKS = r"""(?ix) requir | \bneed | (?:must|you)\ have | dependency | incompatible | not\ (?:installed|available|found)
    | (?:please|should|to|try)\ (?:\w+\ )?(?:install|upgrad|updat) | too\ old | pip\ install\ [\w-]+\["""
_ABSENT = (
    rf"No package metadata was found for (?:The )?({_NAME})",
    rf"The ({_NAME})\S* distribution was not found",
    rf"\b({_NAME}) (?:backend |library |package )?(?:is|seems to be) (?:required|not installed)",
    rf"(?i)\b(?:requires?|install|dependency|have) (?:the |either )?({_NAME})",
    rf"requires either \S+ or ({_NAME})",
)
_FOUND = r"""(?xi) is\ used\ but
    | (?:found|have|got|using|installed|version\ is|\(version)\ (?:(?:NAME|version)[=:\ ]{1,3})?(\d+\.[\d.]*\d)"""
_NOT_COMPILED = r"""(?xi) please\ (?:compile|build)\ (?:\w+\ ){0,3}(?:op|extension|component|kernel)s?\b
    | \bkernels\ (?:could\ not\ be\ loaded|are\ not\ installed) | CUDA\ extension\ \w+\ module\ is\ not\ found"""
_NOT_PACKAGES = (
    "python", "cuda", "pytorch", "version", "capability", "gcc", "driver", "it", "them", "with", "from", "a", *TORCH
)  # fmt: skip
_TELLING_MODELS = (4, 25)  # earlier models have names such as "clip" and "beit", which any dictionary may lack
_AS_SPELLED = {"flash-attention": "flash-attn", "flashattention": "flash-attn", "opencv": "opencv-python"}
_FOR_ANOTHER_NUMPY = r"numpy\.\w+ size changed, may indic|numpy\.core\.\w+ failed to import"
_FOR_NUMPY_1 = r"compiled using NumPy 1\.x|_ARRAY_API not found|Expected 96 from C header, got 88"


def demanded(error: Error) -> Diagnosis | None:
    """Return the diagnosis for a message that asks for a package, or for another version of one."""
    if error.says(_NOT_COMPILED):
        return never_built()
    if not error.says(_ASKS) and not error.type.endswith(("NotFoundError", "NotFound", "VersionConflict")):
        return None
    if listed := error.says(r"packages that were not found in your environment: (\w+)"):  # these are only imports
        return missing.absent(error, listed[1], None)
    is_imports = bool(re.search(r"Import|NotFound|Version|Dependency", error.type))
    told = error.says(_PIP)
    is_bounded = error.type == "Exception" and (error.says(_BOUNDED) or error.says(_AT_MOST))
    if not (
        is_imports
        or is_bounded
        or told
        or error.says(r"(?i)install|upgrad|updat|version|backend is required|is required to|requires the \S+ package")
    ):
        return None
    bounds = [(one[2], f">={one[1]}") for one in re.finditer(_AT_LEAST_OF, error.words)]
    bounds += [(one[1], one[2]) for one in re.finditer(_BOUNDED, error.words)]
    bounds += [(one[1], f">={one[2]}") for one in re.finditer(_AT_LEAST, error.words)]
    bounds += [(one[1], f"<{one[2]}.{int(one[3]) + 1}") for one in re.finditer(_AT_MOST, error.words)]
    bounds = [one for one in bounds if not _is_what_was_found(error, *one)][:1]
    if told and not bounds:
        wants_newer = error.says(r"(?i)(?<!-)\b(?:latest|newer|recent|upgrade|update)\b") or (
            (told[1] or told[3]) and not error.says(r"(?i)installed|please install|not (?:found|available)")
        )
        return _wanted(error, told[2], vouched=True, newer=bool(wants_newer))
    if bounds:
        name = bounds[0][0]
        vouched = bool(told and told[2].lower() == name.lower()) or bool(
            error.says("for a normal functioning|distribution was")
        )
        return _wanted(error, "".join(bounds[0]), vouched)
    outdated = (one[1] for pattern in _OUTDATED for one in re.finditer(pattern, error.words))
    newer = (_wanted(error, name, vouched=False, newer=True) for name in outdated)
    return next(filter(None, newer), None) or _named_as_absent(error)


def _named_as_absent(error: Error) -> Diagnosis | None:
    """Return the diagnosis for the first known package that a refusal names. Other names get no command."""
    vouched = bool(error.says("metadata was|distribution was"))
    named = (one[1] for pattern in _ABSENT for one in re.finditer(pattern, error.words))
    found = next(filter(None, (_wanted(error, name, vouched) for name in dict.fromkeys(named))), None)
    unknown = error.says(rf"^({_NAME}) is (?:required but )?not installed") if error.type == "ImportError" else None
    unknown = unknown or error.says(
        r"(?i)\b(?:please|you (?:need to|must)) install ([A-Za-z]+[_\d]\w*)(?:$|[.,!]| first| to )"
    )
    return found or (missing.absent(error, unknown[1], None) if unknown else None)


def _is_what_was_found(error: Error, name: str, bound: str) -> bool:
    spelled = rf"{re.escape(name)} ?{re.escape(bound)}"
    return bound.startswith("==") and bool(error.says(rf"(?i)(?:found|have|got|using) {spelled}|{spelled} is used"))


def _wanted(error: Error, text: str, vouched: bool, newer: bool = False) -> Diagnosis | None:
    from torchtriage.packages.installed import allows, parsed

    parties, wanted = error.parties, next(parsed([text]), None)
    if wanted is None:
        return None
    if wanted.name == "pytorch" and not (wanted.specifier or newer) and not error.hit.case.said("Disabling PyTorch"):
        return None if "torch" in parties.present.versions else missing.absent(error, "torch", None)
    wanted.name = _AS_SPELLED.get(wanted.name, wanted.name)
    package = parties.package(wanted.name.replace("-", "_"))
    if vouched or not (package.is_known or package.distribution):
        package = parties.named(wanted.name)
    if wanted.name in _NOT_PACKAGES or not (vouched or parties.package(package.module).is_known):
        return None
    wanted.name = package.name
    caller = _asker(error, package)
    spelled = re.escape(package.name).replace(r"\-", "[-_]")
    found = error.says(_FOUND.replace("NAME", spelled))
    if package.distribution and not wanted.extras and allows(wanted, package.distribution.version) and not newer:
        return shadowed.shadowed(error, package.module)  # it is there, and something else keeps it from loading
    if (
        not (
            package.distribution
            if parties.installed
            else found or newer or "<" in text or (wanted.specifier and package.version)
        )
        or wanted.extras
    ):
        if elsewhere := parties.environment and interpreter.elsewhere(error, package.module):
            return elsewhere
        state = "is not installed" + " or too old" * bool(wanted.specifier and not parties.installed)
        hidden = f"if it is installed, `import {package.module}` shows why it does not load"
        return PackageMissing.certain(
            f"{caller or 'this feature'} needs {wanted}, which {state}",
            missing.installing(error.parties, package, wanted, caller),
            None if parties.installed else hidden,
        )
    version = package.version or (found and found[1])
    if version and wanted.specifier and allows(wanted, version) and not newer:
        if not error.says(r"require[sd]\b"):
            return None
        version = None  # the text names another version than the one that failed
    have = f", and {version} is installed" if version else ""
    fix = mismatch.meeting(parties, wanted, caller) if wanted.specifier else mismatch.upgrade(error.parties, package)
    needs = str(wanted) if wanted.specifier else f"a newer {package.name}"
    other = mismatch.upgrade(error.parties, caller) if caller else "update the program that asks for it"
    too_new = "<" in str(wanted.specifier) or "==" in str(wanted.specifier)
    floors = [numbers(one.version) for one in wanted.specifier if one.operator == ">="]
    if version and any(numbers(version) < floor for floor in floors):
        other = Fix(f"if the project needs this {package.name}, install an older {caller or 'release of what asks'}")
    return PackageVersionMismatch.certain(
        f"{who(caller)} requires {needs}{have}", *either(fix, other if too_new else None)
    )


def _asker(error: Error, package: Package) -> Package | None:
    """Return the package that has the requirement. Others borrow the checking function of transformers."""
    frames = (one for one in reversed(error.frames) if not one.path.endswith("utils/versions.py"))
    frame = next((one for one in frames if one.package not in ("python", "pkg_resources", package.module)), None)
    return error.parties.owner(frame)


def model_type(error: Error) -> Diagnosis | None:
    """Return the diagnosis for a checkpoint that names a model or a class which transformers does not have yet."""
    in_mapping = error.type == "KeyError" and error.hit.within(r"transformers/models/auto/configuration_auto", 1)
    is_bare = (
        error.type == "KeyError" and not error.frames and error.hit.case.reported("transformers|pretrained|hugging")
    )
    kind = error.says(
        r"^([\w.-]+)$" if in_mapping or is_bare else r"has model type ([\w.-]+) but Transformers does not recognize"
    )
    tokenizer = error.says(r"Tokenizer class (\w+) does not exist or is not currently imported")
    if not (kind or tokenizer):
        return None
    name = (kind or tokenizer or "  ")[1]
    package = error.parties.package("transformers")
    module = re.sub(r"_(?:text|vision)$", "", name.replace("-", "_"))
    good = package.history and package.history.having(
        f"transformers.models.{module}" if kind else f"transformers.{name}"
    )
    if is_bare and not (good and numbers(good[0].series) >= _TELLING_MODELS and len(name) > 4):
        return None
    if good and package.history and error.parties.lacks(package, good, package.history.releases):
        found = mismatch.dated(error, f"the checkpoint needs `{name}`, which is only in {{when}}", package, good, None)
        return found.hedged() if is_bare else found
    if good:
        return None
    return PackageVersionMismatch.likely(
        f"the checkpoint needs `{name}`, which no known release of transformers has",
        "if the model comes with its own code, import that first, or pass `trust_remote_code=True`",
        mismatch.upgrade(error.parties, package),
    )


def known_refusal(error: Error) -> Diagnosis | None:
    """Return the diagnosis for the refusals that say too little, or say it in words of their own."""
    if error.says(_FOR_ANOTHER_NUMPY) or error.says(_FOR_NUMPY_1):
        return _built_for_another_numpy(error)
    if said := error.says(r"^(\w+)\.[\w.]+ size changed, may indicate binary incompat"):
        package = error.parties.package(said[1])
        restart = "restart the kernel, if it was upgraded under a running one"
        message = f"a compiled module was built for another version of {package.name} than the loaded one"
        return PackageVersionMismatch.likely(message, restart, f"or reinstall {package.name} and what uses it together")
    if error.says("Couldnt find appropriate backend to handle uri|No audio I/O backend is available"):  # torchaudio's
        return _wanted(error, "soundfile", vouched=True)
    if error.says("Cannot find a working triton installation"):
        return _wanted(error, "triton", vouched=True)
    if error.says(r"requires Accelerate: pip install accelerate and the latest version of bitsandbytes"):
        # transformers says this whichever of the two is missing, and also where bitsandbytes finds no GPU.
        return PackageMissing.likely(
            "transformers finds no usable bitsandbytes or accelerate",
            error.parties.install("install both, and restart a notebook's kernel", "bitsandbytes", "accelerate"),
            commands.env("if they are installed, see whether PyTorch has a GPU"),
        )
    if said := error.says(r"(?i)(?:please )?import (\w+) before (\w+)"):
        first = error.parties.package(said[1].lower())
        message = f"this release of {first.name} must be imported before {said[2]}"
        return PackageVersionMismatch.likely(
            message, *either(f"import {first.module} first", mismatch.upgrade(error.parties, first))
        )
    return None


def _built_for_another_numpy(error: Error) -> Diagnosis | None:
    from torchtriage.packages.installed import parsed

    numpy = error.parties.package("numpy")
    binary = error.caller_of(numpy)
    if not binary and error.hit.case.said("Failed to initialize NumPy"):
        return None  # torch's own
    is_too_new = numbers(numpy.version) >= (2,) if numpy.version else error.hit.case.logged(_FOR_NUMPY_1)
    rebuild = (
        mismatch.upgrade(error.parties, binary) if binary else "upgrade or rebuild the package that fails to import"
    )
    if is_too_new:
        has_wheels = numbers(error.parties.python or "3")[:2] < (3, 13)
        fixes = either(mismatch.meeting(error.parties, next(parsed(["numpy<2"]))) if has_wheels else None, rebuild)
        message = f"{binary or 'a package'} was compiled for NumPy 1, and NumPy is {numpy.version or '2'}"
        return PackageVersionMismatch.certain(message, *fixes).explaining(text="numpy|_ARRAY_API")
    newer = error.parties.install("upgrade NumPy within version 1", "--upgrade", "numpy<2")
    message = f"{binary or 'a package'} was compiled for another NumPy than {numpy.version or 'the installed one'}"
    return PackageVersionMismatch.likely(message, *either(newer, rebuild))
