"""Code that extends a library: a subclass whose base class has changed, or a plug-in whose host has."""

from __future__ import annotations

import re

from torchtriage.catalogue.packages import mismatch
from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.catalogue.packages.mismatch import PackageVersionMismatch
from torchtriage.engine.ownership import host_of, owner_of
from torchtriage.model.diagnosis import Diagnosis

# A class that the history lacks is taken for a subclass of what its name ends in.
_BASES = (
    (r"(?:Model|For[A-Z]\w+)$", "transformers.PreTrainedModel"),
    (r"Config$", "transformers.PretrainedConfig"),
    (r"Tokenizer(?:Fast)?$", "transformers.PreTrainedTokenizer"),
    (r"Trainer$", "transformers.Trainer"),
)
_A_MODELS_FORWARD = "transformers.LlamaForCausalLM.forward"
"""`generate` and Trainer pass a new keyword from the release in which their own models take it."""
_SIGNATURE = r"""(?x) (?P<function>[\w.<>]{1,200})\(\)\ (?: got\ an\ unexpected\ keyword\ argument\ (?P<name>\w+)
    | takes\ (?:from\ \d+\ to\ )?\d+\ positional | missing\ \d+\ required\ positional )"""
_CALLS_BACK = r"\bself\.{method}\(|\b(?:fn|hook_fx|callback\.\w+)\("
WRITTEN_BY_USERS = r"forward|<lambda>|__call__|__getitem__|\w+_(?:step|fn|func|function)|compute_metrics|collate\w*"
"""Functions that a library is given to call. If one takes other arguments, that is as often its author's slip."""
_WRAPPERS = ("python", "torch", "peft", "accelerate", "deepspeed")


def overridden(error: Error) -> Diagnosis | None:
    """Return the mismatch where a library calls a replaced method with arguments that the replacement lacks."""
    said = error.says(_SIGNATURE)
    if not said:
        return None
    function = said["function"]
    owner, method = ["", *function.split(".")][-2:]
    frame = next((one for one in reversed(error.frames) if one.package not in _WRAPPERS), None)
    is_bare = not frame and _base_of(owner)  # of a last line, only the class's name tells the library
    library = error.parties.package("transformers") if is_bare else error.parties.owner(frame)
    if not (library and library.history) or library.name in TORCH:
        return None
    known, code = library.history, frame.code if frame else ""
    is_model = method == "forward" and library.name == "transformers"
    calls_back = re.search(_CALLS_BACK.format(method=re.escape(method)), code) or "(" not in code
    if not (is_model or calls_back or (said["name"] and f"{said['name']}=" in code)) or method == "__init__":
        return None
    if (is_model or is_bare) and known.named(owner):
        return None  # its own model gets whatever the batch holds
    name = said["name"] or "".join(re.findall(r"(\w+)\)$", code))  # a new argument comes last
    references = [_A_MODELS_FORWARD] if is_model else known.named(method)
    oldest_first = sorted(references, key=lambda full: -len(known.having(full) or ()))
    spans = ((known.having(full), known.having(f"{full}({name})")) for full in oldest_first)
    existing, passing = next((span for span in spans if span[1]), (None, None))
    if existing and passing and existing[0] != passing[0]:
        earlier = known.releases[: known.releases.index(passing[0])]
        what = f"`{function}` does not take `{name}`, so it was written for {{when}}"
        edit = f"add `{name}=None` to its parameters; if it is a package's or a model's, update that"
        return mismatch.dated(error, what, library, earlier, None, edit)
    is_callback = not owner and re.fullmatch(WRITTEN_BY_USERS, method)
    if references and calls_back and not (is_model or is_bare or is_callback or said["name"]):
        what = f"{library} calls `{function}` with other arguments than it takes, so it was written for another release"
        found = mismatch.undated(error, what, library, None)
        return found.advising(f"or give `{method}` the parameters that it has in the installed {library.name}")
    return None


def _base_of(owner: str) -> str | None:
    return next((base for ending, base in _BASES if re.search(ending, owner)), None)


def inherited(error: Error, owner: str, name: str) -> Diagnosis | None:
    """Return the mismatch where an object lacks what its base class had in some releases."""
    library, asker = error.parties.package("transformers"), error.parties.owner(error.frame_using(name))
    is_a_model = error.hit.within(r"transformers/modeling_utils\.py", 2)
    base = _base_of(owner) or (_BASES[0][1] if is_a_model else None)
    if not (base and library.history) or (error.parties.installed and not library.distribution):
        return None
    good = library.history.having(f"{base}.{name}")
    in_use = library.distribution or error.hit.case.mentions("transformers|pretrained") or "Model" in base
    is_foreign = not (library.history.named(owner) or error.parties.is_own(owner))
    # Trainer also asks plain modules for what only its own have.
    derives = is_a_model or re.search("Config$|Tokenizer", owner)
    if asker and asker.name == library.name and is_foreign and derives:
        what = f"{library} needs `{name}` of `{owner}`, which was written for an earlier release"
        return mismatch.undated(error, what, library, None).advising(f"or update whatever defines `{owner}`")
    if not (good and in_use) or library.release in good:
        return None
    if library.history.releases[-1] in good and (library.history.releases[0] in good or "For" not in owner):
        return None  # a model of another kind lacks it with any release
    what = f"`{owner}` relies on `{base.rpartition('.')[2]}.{name}`, which is only in {{when}}"
    return mismatch.dated(error, what, library, good, None, f"update the package or the model that defines `{owner}`")


def plug_in(error: Error, what: str) -> Diagnosis | None:
    """Return the mismatch where an application's plug-in uses what the application lacks."""
    frame = error.frame_using("")
    host = frame and not frame.package and host_of(frame)
    if not (frame and host):
        return None
    return PackageVersionMismatch.likely(
        f"the plug-in {owner_of(frame)} uses {what}, which this version of {host} lacks",
        f"update both {host} and the plug-in, or take the plug-in back to a commit of {host}'s date",
    )


def plug_in_among(error: Error, what: str) -> Diagnosis | None:
    """Return the mismatch where a call fails beneath a plug-in. Plug-ins replace their host's functions, and age."""
    frame = next((one for one in reversed(error.frames) if host_of(one)), None)
    if frame is None:
        return None
    return PackageVersionMismatch.likely(
        f"{what}: the plug-in {owner_of(frame)} was written for another version of {host_of(frame)} or of a package",
        f"update both {host_of(frame)} and the plug-in; in a saved workflow, add its node anew",
    )
