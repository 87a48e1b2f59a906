"""Changes that no history of names shows: behaviour, file formats, and what a registry or a command line offers."""

from __future__ import annotations

import re
from typing import NamedTuple

from torchtriage.catalogue.packages import mismatch
from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.catalogue.packages.mismatch import PackageVersionMismatch, keyword_of, who
from torchtriage.catalogue.stack.installing import either
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.knowledge.tables import load
from torchtriage.knowledge.versions import numbers
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized


class Change(NamedTuple):
    """A row of changes.toml, which explains the fields."""

    words: str
    what: str
    needs: str = ""
    edit: str | None = None
    where: str = ""
    alone: bool = False


_REMOVAL = r"""(?xi) \b(?:was|has\ been|is)\ (?:deprecated\ and\ )?(?:removed|no\ longer\ supported)\b
    (?: \ (?:in|since|from|as\ of)\ (?:[\w-]+(?:\ |>=))?v?(\d+\.\d+) )?"""
_NOT_REGISTERED = (
    r"(?P<name>[\w.]+) is not in the [\w: ]+ registry",
    r"Unknown model \((?P<name>[\w.-]+)\)",
    r"^Env(?:ironment)? (?:version )?(?P<name>[\w/-]+) (?:for environment \S+ )?(?:not found \(valid|doesnt exist)",
    r"^Unknown quantization type, got (?P<name>[\w-]+)",
    r"Model architectures \[(?P<name>\w+)\] are not supported",
    r"^No registered env with id: (?P<name>[\w/-]+)",
    r"^Unexpected architecture type in GGUF file.{0,200}?(?P<name>\w+)$",
    r"^model_type: (?P<name>[\w.-]+) (?:is )?not (?:in|registered)",
    r"^Key (?P<name>\w+) not in \w+Config\b",
    r"\[(?P<name>\w+)\] is not the name of an existing",
    r"^Un(?:known|recognized|supported) (?:\w+ )?(?:model|architecture|backbone)(?: type| name)?:? (?P<name>[\w./-]+)$",
)
_FRAMES = 3  # the innermost, among which the line that called a library still is


def changed(error: Error) -> Diagnosis | None:
    """Return the diagnosis for an error that a known change of behaviour gives."""
    for change in (Change(**row) for row in load("changes.toml")["change"] if error.says(row["words"])):
        if not change.where or error.hit.within(change.where, _FRAMES) or (change.alone and not error.frames):
            if not change.needs:
                return PackageVersionMismatch.likely(change.what, change.edit)
            return needing(error, change.needs, change.what, change.edit)
    if said := error.says(r"Protobuf Gencode/Runtime .{0,300}gencode (\d[\d.]*\d) runtime (\d[\d.]*\d)"):
        return needing(error, f"protobuf>={said[1]},<{numbers(said[1])[0] + 1}", "its generated code")
    return None


def needing(error: Error, text: str, what: str, edit: str | None = None) -> Diagnosis | None:
    """Return the mismatch where something needs these releases, unless one of them is installed."""
    from torchtriage.packages.installed import allows, parsed

    parties, wanted = error.parties, next(parsed([text]))
    package = parties.named(wanted.name)
    if package.distribution and allows(wanted, package.distribution.version):
        return None
    caller = error.caller_of(parties.package("google.protobuf") if wanted.name == "protobuf" else package)
    if declared := mismatch.unmet(error, caller, package):
        return declared
    have = f", and {package.version} is installed" if package.version else ""
    installs = not package.history or any(
        allows(wanted, one.version) and parties.present.runs(one) for one in package.history.releases
    )
    pin = mismatch.meeting(parties, wanted) if installs else None
    upgrade = mismatch.upgrade(parties, caller) if caller and "<" in text else None
    return PackageVersionMismatch.likely(f"{what} needs {text}{have}", *either(pin, upgrade, edit))


def announced(error: Error) -> Diagnosis | None:
    """Return the diagnosis where a library says in which release it removed something."""
    library = error.raiser
    removal = error.says(_REMOVAL)
    if removal and library and library.is_known and library.name not in TORCH:
        if removal[1]:
            return needing(error, f"{library.name}<{removal[1]}", "what the code uses", "do as the message says")
        caller = error.caller_of(library)
        found = mismatch.undated(error, f"{who(caller)} uses what {library} has dropped", library, caller, gone=True)
        return found.advising("or do as the message says")
    if removal and removal[1] and not (error.frames or error.says("(?i)torch")):
        what = f"the code uses what a library removed in {removal[1]}"
        return PackageVersionMismatch.likely(
            what, f"downgrade it to a version <{removal[1]}", "or do as the message says"
        )
    if taken := error.says(r"^(\w+) is already used by a Transformers (?:config|model)"):
        known = error.parties.package("transformers").history
        if known and (having := known.having(f"transformers.models.{taken[1]}")):
            what = f"registering a `{taken[1]}` of its own"
            return needing(error, f"transformers<{having[0].series}", what, "pass `exist_ok=True` to `register`")
    if taken := error.says(r"^(\w+) is already registered in \w+"):
        return PackageVersionMismatch.likely(
            f"the project registers a `{taken[1]}` of its own, and a later release of a library has one too",
            "install the versions that the project names, or register it with `force=True`",
        )
    if error.says("data object was created by an older version of PyG"):
        message = "this graph was stored by torch-geometric 1, and 2 cannot read it"
        return PackageVersionMismatch.certain(message, "delete the data set's `processed` folder, to make it again")
    return None


def unregistered(error: Error) -> Diagnosis | None:
    """Return the diagnosis for a model, a task or an option that a library's registry lacks."""
    if not (said := next(filter(None, map(error.says, _NOT_REGISTERED)), None)):
        return None
    library = error.raiser
    raised_by = error.hit.error.type.rpartition(".")[0].partition(".")[0] if error.hit.error else ""
    name = library.name if library else raised_by or ("timm" if error.says(r"Unknown model \(") else "the library")
    return PackageVersionMismatch.likely(
        f"nothing has registered `{said['name']}` with {name}: it belongs to another version, a plug-in or a fork",
        f"install the version of {name} that the project names, or its own copy with `pip install -e .`; "
        f"for a new model, upgrade {name}",
        "if a plug-in or your own module defines it, import that first; and check its spelling",
    )


def of_hub_code(error: Error) -> Diagnosis | None:
    """Return the diagnosis where a model's own code from the Hub, which nobody updates, trips over an object."""
    trips = error.type in ("AttributeError", "TypeError", "KeyError") or error.says("values to unpack")
    if not (trips and error.hit.within(r"\btransformers_modules/", 1)):
        return None
    return PackageVersionMismatch.likely(
        "the model's own code (`trust_remote_code`) was written for another release of transformers",
        "install the release that `transformers_version` in its `config.json` names",
        "or download the model's latest code, or leave `trust_remote_code` out if transformers has the model by now",
    )


def unused_argument(error: Error) -> Diagnosis | None:
    """Return the diagnosis for a script's option that only some releases of TrainingArguments take."""
    if not error.says("not used by the HfArgumentParser"):
        return None
    package = error.parties.package("transformers")
    known = package.history
    for name in re.findall(r"\w{3,60}", error.words.partition("HfArgumentParser")[2]):
        good = known and known.having(f"transformers.TrainingArguments({name})")
        if known and good and error.parties.lacks(package, good, known.releases):
            moved = known.moved_to(f"transformers.TrainingArguments({name})")
            edit = f"write `--{keyword_of(moved)}`" if moved else f"leave `--{name}` out, or rename it"
            return mismatch.dated(error, f"the option `--{name}` is only in {{when}}", package, good, None, edit)
    return None


@on("invalid choice: '{name:word}' (choose from", "Error: No such command '{name:word}'", in_long_logs=False)
def unknown_to_a_tool(hit: Hit) -> Diagnosis | None:
    """A script's own options are its reader's to get right. An installed tool's come from its documentation."""
    from torchtriage.packages.parties import near

    usage = hit.case.logged(r"^\W{0,4}usage: (\S{1,80})")
    is_script = usage[1].endswith(".py") if usage else hit.case.logged(r"\.py: error:")
    offered = re.findall(r"'([\w-]{1,60})'", hit.message.partition("choose from")[2])
    if is_script or hit.is_warning or near(hit["name"], [one for one in offered if one not in hit["name"]]):
        return None
    tool = f"`{usage[1]}`" if usage else "tool"
    return Unrecognized.undecided(
        f"the installed {tool} has no `{hit['name']}`",
        "if another package has a command of the same name, `which` shows whose it is: reinstall the one you mean",
        PackageVersionMismatch.possibly(
            "the instructions may be for another version of it",
            "upgrade its package, or follow the documentation of the installed version",
        ),
    ).ranked(Standing.WEAK)
