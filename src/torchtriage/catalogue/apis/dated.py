"""Names that came to PyTorch or left it."""

import re

from torchtriage.catalogue.stack.evidence import IMPORT_ERRORS, running_stack, sources
from torchtriage.catalogue.stack.installing import way_out
from torchtriage.engine import commands
from torchtriage.engine.case import Case, Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.knowledge.apis import DatedApi, dated, dated_keyword, dated_member
from torchtriage.knowledge.versions import is_older
from torchtriage.model.diagnosis import Advice, Diagnosis, Standing
from torchtriage.model.report import Location

_OURS = re.compile(r"torch(?:vision|audio|text)?(?:\.|$)")
_MOST_CALLS = 20  # of a pasted script's constructors, that are looked up
_LONGEST_NOTICE = 160  # characters; what follows in a warning is advice


class TorchTooOld(Diagnosis, id="torch-too-old"):
    """The code needs a later PyTorch.

    The function, module or argument was added after the installed release. Often a library was upgraded and PyTorch was
    not.
    Fix: Upgrade PyTorch, or pin the library to a version from the same period.
    """


class ApiRemoved(Diagnosis, id="api-removed"):
    """The code needs something that PyTorch has since removed.

    The function, module or behaviour existed in the release that the code was written for, and the installed one no
    longer has or accepts it.
    Fix: `torchtriage check --fix` rewrites many of these. For a library, upgrade it.
    """

    @classmethod
    def replaced(cls, message: str, replacement: str | None) -> "ApiRemoved":
        return cls.certain(message, replacement and f"use {replacement}")


class ApiDeprecated(Diagnosis, id="api-deprecated"):
    """The code uses something that is due for removal.

    It still works. A deprecation warning above a traceback is not why the program failed.
    Fix: `torchtriage check --fix` rewrites many of these.
    """

    @classmethod
    def notice(cls, message: str, advice: str | None = None) -> "ApiDeprecated":
        return cls.certain(message, advice).ranked(Standing.NOTICE)


def removed_api(hit: Hit, message: str, replacement: str | None) -> Diagnosis:
    library = hit.user_frame and hit.user_frame.package
    update = f"upgrade {library}, whose code this is" if library else commands.check(hit, "find what else has aged")
    older = None if library else "or use the older PyTorch that the project names"
    return ApiRemoved.replaced(message, replacement).advising(update, older).explaining(text=IMPORT_ERRORS)


def _upgrade(case: Case, version: str | None = None, package: str = "torch") -> Advice:
    if version and package == "torch" and case.facts.stack.torch:
        return way_out(running_stack(case), at_least=version)[0]
    return f"upgrade to {package} {version} or later" if version else "upgrade PyTorch"


def _before_the_table(case: Case, what: str) -> Diagnosis:
    return TorchTooOld.likely(f"torch {case.facts.stack.torch} does not have {what} yet", _upgrade(case))


@on(
    "module '{module:word}' has no attribute '{name:word}'",
    "cannot import name '{name:word}' from '{module:word}'",
    "No module named '{module:word}'",
    "No module named {module:word}",
    "cannot import name '{name:word}'",
    "cannot import name {name:word}",
    "'module' object has no attribute '{name:word}'",
)
def missing_name(hit: Hit) -> Diagnosis | None:
    module, name = hit["module"], hit["name"]
    if module == "object":  # without its quotes, Python 2's wording looks like that of a module named so
        module = ""
    if not module or ("." not in module and not _OURS.match(module) and not name):
        module = _module_in_code(hit, name or module)
        name = "" if module.endswith(hit["module"] or "\0") else name
    if not _OURS.match(module) or "partially initialized" in hit.message:
        return None
    api = dated(f"{module}.{name}" if name else module)
    if api and name and hit["module"] and not api.name.endswith(name):
        api = None  # that is the date of a module which is there
    if api is None and name and module.partition(".")[0] == "torch" and hit.case.torch_before("1.0"):
        return _before_the_table(hit.case, f"`{module}.{name}`")  # it knows only some of what came before 1.0
    is_own = hit.error and hit.error.name == "ImportError" and not any(one.package for one in hit.frames[-1:])
    if api is None and is_own and name.startswith("_") and module.count(".") > 1:
        message = f"`{module}.{name}` is private, and the installed PyTorch does not have it"
        advice = "use the older PyTorch that the project names, or replace this with the public API"
        return ApiRemoved.likely(message, advice)
    return _dated(hit, api)


def _module_in_code(hit: Hit, name: str) -> str:
    """Python 2 and early Python 3 leave the module out of the message."""
    code, name = hit.frames[-1].code if hit.frames else hit.case.authors_text, re.escape(name)
    imported = re.search(rf"from (torch[\w.]{{0,100}}) import(?=.*\b{name}\b)|from (torch[\w.]*\.{name}) import", code)
    if imported:
        return imported[1] or imported[2]
    used = re.search(rf"\b(torch[\w.]{{0,100}}|nn[\w.]{{0,40}}|F)\.{name}\b", code)
    return re.sub(r"^(nn|F$)", lambda alias: "torch.nn" + ".functional" * (alias[0] == "F"), used[1]) if used else ""


@on(
    LinePattern(
        "has no attribute", r"(?<!module )'(?P<owner>[\w.]{1,80})' (?:object )?has no attribute '(?P<name>\w{1,80})'"
    )
)
def missing_member(hit: Hit) -> Diagnosis | None:
    is_torchs = hit.case.about_torch or hit["owner"] in ("Tensor", "Parameter", "Variable")
    return _dated(hit, dated_member(hit["owner"].rpartition(".")[2], hit["name"])) if is_torchs else None


@on(
    LinePattern(
        "unexpected keyword argument",
        r"(?P<function>[\w.]{1,80})\(\) got an unexpected keyword argument '(?P<name>\w{1,60})'",
    ),
    LinePattern("is an invalid keyword argument", r"'(?P<name>weights_only|mmap)' is an invalid keyword argument for"),
)
def missing_keyword(hit: Hit) -> Diagnosis | None:
    owner, _, function = (hit["function"] or "load").rpartition(".")
    names = [function]
    if function in ("__init__", "init"):  # only the line that made the call shows whose constructor it was
        names = [owner] if owner else re.findall(r"\b([A-Z]\w{1,60}|autocast)\(", hit.code or hit.case.authors_text)
    found = next(filter(None, (dated_keyword(name, hit["name"]) for name in names[:_MOST_CALLS])), None)
    calls_torch = not hit.code or re.search(r"\b(?:nn|F|torch)\.", hit.code)
    if found is None and calls_torch and hit.case.torch_before("0.4.1"):
        # The table begins at 0.4, and nothing that torch 0.x's own callers used had been removed by then.
        return _before_the_table(hit.case, f"the argument `{hit['name']}`")
    return _dated(hit, found)


def _dated(hit: Hit, api: DatedApi | None) -> Diagnosis | None:
    if api is None:
        return None
    installed: str | None = getattr(hit.case.facts.stack, api.package, None)
    have, evidence = f", and {installed} is installed" if installed else "", sources(hit.case, api.package)
    if api.added and (is_older(installed, api.added) if installed else not api.removed):
        library = hit.user_frame and hit.user_frame.package
        asker = hit.frames[-1].package if hit.frames else None
        if api.package == "torch" and asker in ("torchvision", "torchaudio"):
            library = asker  # each is built for one release of torch
        too_old = TorchTooOld.certain(
            f"`{api.name}` came with {api.package} {api.added}{have}",
            _upgrade(hit.case, api.added, api.package),
            f"or install an older {library}" if library else None,
        )
        return too_old.citing(*evidence).explaining(text=IMPORT_ERRORS)
    if not api.removed or (installed and is_older(installed, api.removed)):
        return None  # the stated version has it, so the installation is damaged or the name is shadowed
    diagnosis = removed_api(hit, f"`{api.name}` was removed in {api.package} {api.removed}{have}", api.replacement)
    if api.added and not installed:
        diagnosis = diagnosis.hedged().or_else(TorchTooOld.possibly(f"it is also missing before {api.added}"))
    return diagnosis.citing(*evidence)


@on(
    "{requires torch|requires pytorch|require torch|needs torch}{...12}>={needed:word}",
    "is not available in this version of {py|}torch",
    "Please {upgrade|update} {your |to a newer |}{py|}torch{ version| to|.}",
    "upgrade torch to at least v{needed:word}",
    "requires PyTorch {needed:word} or {higher|later|newer|above}",
    "PyTorch >= {needed:word} is required",
    "are not met. Please install torch>={needed:word}",
    "infer_schema(func): Parameter {...60} has unsupported type {list[|torch.Tensor. }",
    "PyTorch {needed:word} or {higher|later|newer|above} is required",
    "Python {...8} not yet supported for torch.compile",
    "Dynamo is not supported on Python",
    "torch.compile is not supported on Python",
    "Expected one of cpu, cuda, {...300}at start of device string: {mps|xpu}",
)
def library_asks_for_more(hit: Hit) -> Diagnosis | None:
    needed = commands.safe_version(hit["needed"])
    what = f"torch {needed} or later" if needed else "a later PyTorch for the feature or Python in use"
    diagnosis = TorchTooOld.certain(f"this code needs {what}", _upgrade(hit.case, needed))
    if hit.error:
        return diagnosis
    warning = diagnosis.ranked(Standing.WARNING).explaining(text=r"PyTorch library|name '(?:nn|torch)'")
    return warning if "Disabling PyTorch" in hit.message else None


@on(
    "is now deprecated in favor of",
    "volatile was removed and now has no effect",
    "args will be deprecated",
    "is deprecated{. Please use|, please use| since 0.13|. Use}",
)
def deprecation(hit: Hit) -> Diagnosis | None:
    text = hit.line.text.rpartition("Warning: ")[2]
    if not hit.is_warning or not re.search(r"torch|nn\.|volatile|size_average|pretrained", text):
        return None
    first_sentence = re.split(r"(?<=[a-z_)`'])\. (?=[A-Z])", text)[0][:_LONGEST_NOTICE].rstrip(".")
    origin = re.match(r"\s{0,8}(\S{1,300}\.py):(\d{1,7}): ", hit.line.text)
    place = Location(origin[1], int(origin[2])) if origin else None
    return ApiDeprecated.notice(first_sentence).at(place)
