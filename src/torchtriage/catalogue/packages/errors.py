"""The detectors: each error that no other rule knows is offered to this family's readers, in turn."""

from __future__ import annotations

import re
from functools import lru_cache

from torchtriage.catalogue.jobs.paths import PathMissing
from torchtriage.catalogue.packages import (
    broken,
    calls,
    changes,
    guards,
    installation,
    interpreter,
    mismatch,
    missing,
    names,
    overrides,
    shadowed,
)
from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.engine.case import Case, Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.model.diagnosis import Diagnosis, Standing

_MOST_ERRORS = 10  # different ones that are worked out. Each may read an environment, and a report shows five
_WRAPPERS = r"Failed to import|Could not import module|error occurred while trying to find"
_OF_CODE = r"(?:Type|Attribute|Import|Name|Value|Key|Assertion|Pydantic\w*)Error"


def _read(error: Error) -> Diagnosis | None:
    readers = (
        changes.changed, guards.known_refusal, guards.model_type, installation.system_library, shadowed.by_its_file,
        interpreter.language, shadowed.source_tree, broken.said_to_be_damaged, names.lacking, guards.demanded,
        changes.announced, changes.unregistered, changes.unused_argument, overrides.overridden, calls.keyword,
        calls.required, calls.counted, calls.into_a_binary, calls.member, missing.after_a_guarded_import,
        names.undefined, _by_its_frames, changes.of_hub_code,
    )  # fmt: skip
    return next(filter(None, (read(error) for read in readers)), None)


def _by_its_frames(error: Error) -> Diagnosis | None:
    """Whatever its words, an error is two packages' if one is only being imported, or rules the other out."""
    frames = [frame for frame in error.frames if frame.package != "python"]
    if not (frames and frames[-1].package):
        return None
    importing = next((frame for frame in reversed(frames) if frame.function == "<module>"), None)
    at_import = importing is not None and importing.package is not None
    is_of_code = re.fullmatch(_OF_CODE, error.type)
    if not (at_import or (is_of_code and len({frame.package for frame in frames} - {None, *TORCH}) > 1)):
        return None
    callee = error.parties.owner(frames[-1])
    if callee is None or callee.name in (*TORCH, "python"):
        return None
    caller = error.caller_of(callee)
    if declared := caller and mismatch.unmet(error, caller, callee):
        return declared
    if not at_import:
        return None
    if is_of_code and (damaged := broken.damaged(error, callee.module)):
        return damaged
    if is_of_code and importing and caller and importing.package == caller.module:
        return mismatch.undated(error, f"{caller} cannot be imported with the installed {callee}", callee, caller)
    needed = error.parties.present.requires.get(callee.name, ())
    others = map(error.parties.named, (one.name for one in needed if is_of_code or one.name in error.words))
    found = (mismatch.unmet(error, callee, other) or shadowed.shadowed(error, other.module) for other in others)
    return next(filter(None, found), None)


@lru_cache(maxsize=1)
def _answers(case: Case) -> dict[object, Diagnosis | None]:
    return {}


@on_unknown
def raised(hit: Hit) -> Diagnosis | None:
    assert hit.error
    answers, key = _answers(hit.case), (hit.error.headline, hit.frames[-2:])
    if key not in answers and sum(map(bool, answers.values())) < _MOST_ERRORS:
        if hit.error.chained_to and re.search(_WRAPPERS, hit.error.message):
            return None  # a lazy import passes the real error on, which has its own frames
        answers[key] = _read(Error(hit))
    if not (found := answers.get(key)):
        return None
    # Programs print such errors and go on, so one without a traceback yields to any that has one.
    traced = (error for error in hit.case.log.errors if error.frames and error.type)
    printed = not hit.has_traceback and any(error.chained_to != hit.error for error in traced)
    earlier = hit.error.chained_to
    handled = re.escape(earlier.message.partition("\n")[0] or earlier.name) if earlier else None
    text = "|".join(filter(None, (_WRAPPERS, "with an error set", found.explains_text, handled)))
    victims = [PathMissing] if earlier else []  # a library looked for a file of that name first
    return found.ranked(Standing.FALLBACK if printed else Standing.WEAK).explaining(*victims, text=text)


@on(
    "No module named",
    "cannot import name",
    "has no attribute",
    "got an unexpected keyword argument",
    "required positional argument",
    "backend is required for",
    "is required but not installed",
    "is required for a normal functioning",
    "but Transformers does not recognize",
    "may indicate binary incompatibility",
    "is already registered in optimizer",
    "Can't get attribute",
    "packages that were not found in your environment",
    "failed to be inspected",
)
def printed(hit: Hit) -> Diagnosis | None:
    """The same words without an exception's type: in a title, or as an application shows them."""
    if (hit.error and hit.error.type) or hit.is_warning or hit.case.is_job_log:
        return None
    raised = {error.type for error in hit.case.log.errors} - {"", "NameError"}  # that follows an import that was caught
    if raised or re.search(r"(?i)without|fall(?:ing)? ?back|skip|optional|\binfo\b", hit.line.text):
        return None
    if hit.line.stamped and any(line.stamped for line in hit.case.log.lines[hit.match.last + 2 :]):
        return None  # the program went on
    found = _read(Error(hit))
    return found and found.hedged().ranked(Standing.FALLBACK).explaining(text=found.explains_text or "is not defined")
