"""A call or an attribute that one release takes and another refuses.

The same words come from plain bugs, so a package is blamed only if its history, or the frames, show two parties.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchtriage.catalogue.packages import mismatch, names, overrides, shadowed
from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.catalogue.packages.mismatch import PackageVersionMismatch, as_of, keyword_of, who
from torchtriage.catalogue.stack.installing import either
from torchtriage.knowledge.packages import is_extension
from torchtriage.model.diagnosis import Diagnosis

if TYPE_CHECKING:
    from torchtriage.knowledge.ecosystem import History
    from torchtriage.packages.parties import Package

_FUNCTION = r"(?P<function>[\w.<>]{1,200})\(\)"
_CONSTRUCTORS = ("__init__", "__new__", "init", "new")  # markdown eats the underscores
_PLAIN_VALUES = ("NoneType", "Tensor", "Parameter", "Namespace", "DataParallel", "DistributedDataParallel")
_OF_TORCH = r"\b(?:torch|nn|optim|transforms)\.|DataLoader\(|\bsuper\("
_MOST_CONFIGURED = ["Trainer", "TrainingArguments"]  # tried for a keyword that left, where nothing names the class
_MOST_CALLS = 5  # on one line


def keyword(error: Error) -> Diagnosis | None:
    """Return the diagnosis for a keyword that a function does not take."""
    said = error.says(rf"(?:{_FUNCTION} |^)got an unexpected keyword argument (?P<name>\w+)")
    if not said:
        return None
    name, spelled = said["name"], said["function"] or _call_with(error, said["name"])
    tails = _called(error, spelled)
    loading = error.hit.within(r"transformers/modeling_utils\.py:from_pretrained", 2) or not error.frames
    is_loading = loading and re.fullmatch(r"\w+For[A-Z]\w+\.\w*init\w*", spelled)
    for callee, known, function, full in _definitions(error, tails or _MOST_CONFIGURED, f"({name})"):
        caller, good = error.caller_of(callee), known.having(full)
        if not (tails or (good and good[-1] != known.releases[-1] and not error.frames)):
            continue
        if good and error.parties.lacks(callee, good, known.having(function) or good):
            moved = known.moved_to(full)
            edit = f"pass `{keyword_of(moved)}=` instead" if moved else f"leave `{name}=` out, or rename it"
            what = f"{who(caller)} passes `{name}=` to `{_short(function)}`, which takes it only in {{when}}"
            return mismatch.dated(error, what, callee, good, caller, edit)
        if not good and not caller and (meant := known.nearest(full)):
            return names.typo(f"{name}=", f"{keyword_of(meant)}=", f"no release of `{_short(function)}` takes")
        if good == () and not (caller or is_loading) and callee in error.parties.related(error.frame_using(name)):
            return None
    if is_loading:
        return PackageVersionMismatch.likely(
            f"`from_pretrained` hands the keywords that it does not know to the model, which refuses `{name}=`",
            "upgrade transformers if the keyword is newer than it, or go back if it was removed; check its spelling",
        )
    what = f"passes `{name}=` to `{spelled}`, which does not take it"
    found = _between_two(error, what, tails, name)
    return found or (None if error.says("Did you mean") else _from_the_log_alone(error, what, spelled, tails))


def _call_with(error: Error, keyword: str) -> str:
    """Return the function that a line passes a keyword to. `inspect`, which decorators ask, does not name it."""
    calls = (
        re.search(rf"\b(\w{{1,80}})\((?:[^()]|\([^()]{{0,200}}\)){{0,200}}\b{keyword} ?=", one.code)
        for one in reversed(error.frames)
    )
    return next((call[1] for call in calls if call), "a function")


def required(error: Error) -> Diagnosis | None:
    """Return the diagnosis for an argument that has become necessary."""
    said = error.says(rf"{_FUNCTION} missing \d+ required (?:positional|keyword-only) arguments?: (?P<name>\w+)")
    if not said or said["name"] == "self" or re.search(r"(?:Error|Exception)\.__", said["function"]):
        return None  # an exception that was rebuilt in another process, and hides the real one
    name, tails = said["name"], _called(error, said["function"])
    for callee, known, function, full in _definitions(error, tails, f"({name})"):
        demanding, having = known.demanding(full), known.having(function) or ()
        good, caller = [one for one in having if one not in demanding], error.caller_of(callee)
        if demanding and good and error.parties.lacks(callee, good, having):
            what = f"{who(caller)} calls `{_short(function)}` without `{name}`, which works only in {{when}}"
            return mismatch.dated(error, what, callee, good, caller, f"pass `{name}=`")
        if demanding and not caller:
            return None
    what = f"calls `{said['function']}` without `{name}`"
    # A named tuple to which a release has added a field, or a class that has changed throughout.
    is_a_record = said["function"].endswith("__new__") or error.says(r"__init__\(\) missing [3-9]")
    if found := _between_two(error, what, tails):
        return found
    if is_a_record and not error.parties.environment:
        return _from_the_log_alone(error, what, said["function"], tails)
    return _by_the_methods_name(error, what, said["function"])


def counted(error: Error) -> Diagnosis | None:
    """Return the diagnosis for too many positional arguments."""
    said = error.says(rf"{_FUNCTION} (?:takes (?:from \d+ to )?\d+ positional argument|got multiple values for arg)")
    if not said:
        return None
    what = f"gives `{said['function']}` other arguments than it takes"
    found = _between_two(error, what, _called(error, said["function"])) or _in_a_library(error, what, said["function"])
    found = found or _by_the_methods_name(error, what, said["function"])
    return found and found.advising("if the call is yours, pass the later arguments by keyword")


def into_a_binary(error: Error) -> Diagnosis | None:
    """Return the mismatch where an extension's own Python code calls a compiled function wrongly."""
    library = error.raiser
    if not (library and is_extension(library.name) and error.says(r"^\w+\(\): incompatible function arguments")):
        return None
    return PackageVersionMismatch.likely(
        f"{library} calls a compiled function with other arguments than it takes, as when their versions differ",
        f"uninstall {library.name} and the package of that function, and reinstall the versions that the project names",
        "if they agree, one of the arguments that you pass has the wrong type",
    )


def member(error: Error) -> Diagnosis | None:
    """Return the diagnosis for an attribute that an object lacks."""
    said = error.says(r"(?:(?:type object |^)(\w+)|([\w.]+) object) has no attribute (\w+)")
    owner = (said[1] or said[2]).rpartition(".")[2] if said else ""
    if not said or owner.islower() or owner in _PLAIN_VALUES:
        return None
    name = said[3]
    frame, slip = error.frame_using(name), None
    for callee, known, cls, full in _definitions(error, [owner, *error.parties.bases(owner)], f".{name}"):
        good, caller = known.having(full), error.parties.owner(frame)
        if caller and caller.name == callee.name:
            return None  # an object of its own that was pickled, subclassed or half made
        if good and error.parties.lacks(callee, good, known.having(cls) or good):
            moved = known.moved_to(full)
            what = f"{who(caller)} uses `{owner}.{name}`, which is only in {{when}}"
            edit = f"use `{moved}` instead" if moved else f"edit the code to do without `{name}`"
            return mismatch.dated(error, what, callee, good, caller, edit)
        if not (caller or slip or error.parties.is_own(owner)) and good == () and (meant := known.nearest(full)):
            slip = names.typo(f"{owner}.{name}", meant.rpartition(".")[2], f"no release of {callee.name} has")
    if slip:
        return slip
    caller = error.parties.owner(frame)
    other = error.parties.provider(owner, frame) or _named_after(error, owner)
    if caller and other and (declared := mismatch.unmet(error, caller, other)):
        return declared
    if other and not (caller or other.history or other.distribution or error.says("Did you mean")):
        what = f"the code uses `{owner}.{name}`, which the installed {other} lacks"
        return None if other.name in TORCH else mismatch.undated(error, what, other, None)
    return overrides.inherited(error, owner, name)


def _named_after(error: Error, cls: str) -> Package | None:
    """Return the package whose name a class in a log bears in capitals, as `DGLGraph` does."""
    capitals = None if error.parties.environment else re.match(r"[A-Z]{3,}(?=[A-Z][a-z])", cls)
    package = capitals and error.parties.package(capitals[0].lower())
    return package if package and is_extension(package.module) else None


def _called(error: Error, function: str) -> list[str]:
    """Return the names that the function may be listed under. Before Python 3.10, only the line names a class."""
    *owners, last = function.split(".")
    if last not in _CONSTRUCTORS:
        return [".".join([*owners[-1:], last])]
    lines = [frame.code for frame in error.frames[-2:]][::-1]
    return owners[-1:] or [name for line in lines for name in re.findall(r"\b([A-Z]\w+)\(", line)][:_MOST_CALLS]


def _short(function: str) -> str:
    return ".".join(part for part in function.split(".")[-2:] if part[0].isupper() or function.endswith(part))


def _definitions(error: Error, tails: list[str], ending: str) -> Iterator[tuple[Package, History, str, str]]:
    """Yield each package that has one of these, with its history, the full name, and that name with the ending."""
    parties, frame = error.parties, error.frame_using(ending.strip("()."))
    for package, name in (found for tail in tails for found in parties.definitions(tail, frame)):
        inherited = package.history.elsewhere(name + ending) if package.history else ()
        for owner, full in ((package, name + ending), *((parties.package(one), one) for one in inherited)):
            if owner.history and owner.name != "python":
                yield owner, owner.history, full.removesuffix(ending), full


def _between_two(error: Error, what: str, tails: list[str], keyword: str = "") -> Diagnosis | None:
    """Return the mismatch where no history helps, if the caller and the function are in different packages."""
    parties, tail = error.parties, next(iter(tails), "")
    if not tail or tail.endswith(("forward", "<lambda>", "__call__")) or parties.is_own(tail):
        return None  # a model gets whatever its batch holds
    frame = error.frame_using(keyword)
    caller, callee = parties.owner(frame), parties.provider(tail, frame)
    if callee and callee.name in TORCH:
        return None
    if callee and (hidden := shadowed.shadowed(error, callee.module)):
        return hidden
    if callee and caller and caller.name == callee.name:
        caller = error.caller_of(callee)
    if callee and not caller and keyword and (meant := parties.near_keyword(callee, tail, keyword)):
        return names.typo(f"{keyword}=", f"{meant}=", f"{callee} has no")
    if callee and (caller or keyword):
        return mismatch.undated(error, f"{who(caller)} {what} in the installed {callee}", callee, caller)
    if caller and keyword and frame and re.search(rf"\b{keyword} ?=", frame.code):  # the library's own words
        what = f"{caller} {what}: the package that has that function is of another release than it expects"
        return PackageVersionMismatch.likely(what, mismatch.upgrade(parties, caller), f"or {as_of('its')}")
    return None


def _in_a_library(error: Error, what: str, function: str) -> Diagnosis | None:
    """Return the mismatch where a library's own call fails. It was tested, so the function has changed since."""
    parties, first, last = error.parties, function.partition(".")[0], function.rpartition(".")[2]
    callers = (
        one for one in reversed(error.frames) if one.package != "python" and (one.package or "**" not in one.code)
    )
    library = parties.owner(next(callers, None))
    if not library or library.name in TORCH or re.fullmatch(overrides.WRITTEN_BY_USERS, last) or parties.is_own(first):
        return None
    if "." not in function and not last.startswith("_") and not error.hit.within(rf"\b{re.escape(last)}\(", 1):
        return None  # a plain function that the library knows under another name is a callback
    patcher = parties.package(last.strip("_").partition("_")[0])  # a patch often bears its package's name
    others = [patcher] * (patcher.is_known and patcher.name not in ("python", library.name))
    return PackageVersionMismatch.likely(
        f"{library} {what}: that function, or its caller, was written for another version of {library.name}",
        *either(
            *(mismatch.upgrade(parties, one) for one in others),
            f"pin the version of {library.name} that the project names, or update both",
            as_of("the code's"),
        ),
    )


def _by_the_methods_name(error: Error, what: str, function: str) -> Diagnosis | None:
    """Return the mismatch for a bare last line whose method, such as `_get_train_sampler`, only one library has."""
    owner, _, method = function.rpartition(".")
    if error.frames or not owner or method.strip("_").count("_") < 2:
        return None
    homes = {package.name.removeprefix("pytorch-") for package, _ in error.parties.definitions(method, None)}
    if not (homes := homes - {"trl"} if "transformers" in homes else homes) or len(homes) > 1:
        return None
    home = homes.pop()
    return PackageVersionMismatch.likely(
        f"{home} {what}, so that class was written for another version of it",
        f"pin the version of {home} that the project names, or update the package that has `{owner}`",
    )


def _from_the_log_alone(error: Error, what: str, function: str, tails: list[str]) -> Diagnosis | None:
    """Return the mismatch where the files are not here. Published code seldom calls its own functions wrongly."""
    if error.parties.environment:
        return None
    found = _in_a_library(error, what, function) or overrides.plug_in_among(error, f"the code {what}")
    found = found or _by_the_methods_name(error, what, function)
    if found or not (home := tails and _home(error, tails[0])):
        return found
    return PackageVersionMismatch.likely(
        f"the code {what}: it was probably written for another version of {home}",
        "install the version or the fork that the project names, or its own copy with `pip install -e .`; "
        "or upgrade that package",
        "if the definition is your own, make the call agree with it",
    )


def _home(error: Error, tail: str) -> str | None:
    """Return words for the package that defines a function, or None if it may be the program's or torch's."""
    frame = error.frames[-1] if error.frames else None
    first, _, method = tail.partition(".")
    if re.fullmatch(overrides.WRITTEN_BY_USERS, method or first):
        return None
    if frame and (first.islower() or frame.package in TORCH or re.search(_OF_TORCH, frame.code)):
        return None
    homes = {package.name for package, _ in error.parties.definitions(first, frame)}
    is_a_librarys = (homes or method == "from_pretrained") and not (frame and f"self.{method}(" in frame.code)
    if method and not is_a_librarys:
        return None
    is_named = len(homes) == 1 and (method or error.hit.case.mentions(min(homes)))
    return homes.pop() if is_named else "the package that defines it"
