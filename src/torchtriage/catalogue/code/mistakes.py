"""Slips in plain Python that PyTorch code is prone to."""

import re

from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.model.diagnosis import Diagnosis, Standing

_SILENT_HANDLER = r"(?:\.to\(|\.cuda\(|model\()[\s\S]{0,600}?^\s{0,40}except(?: Exception)?:\s{1,60}(?:pass|continue)\b"
_SKIPPED = r"(?i)(?:\boom\b|out of memory|exception|error)[^.]{0,60}\b(?:skip|ignor|continu)"
_ONE_EPOCH = 60  # lines, about as many as the skipped steps of an epoch print


class UnpackingMismatch(Diagnosis, id="unpacking-mismatch"):
    """An assignment unpacks a different number of values than it has names.

    `a, b = f(x),` with the second value on the next line is a complete statement that raises ValueError. Inside a `try`
    that hides errors, both names silently keep their old values.
    Fix: Put the values in one pair of brackets.
    """


class SwallowedException(Diagnosis, id="swallowed-exception"):
    """An `except` hid the first failure.

    A transfer or a step failed inside `try`, the handler carried on, and a later line met the data in the wrong state.
    Fix: Let the exception through, or catch only the type that you expect.
    """


@on("referenced before assignment", "cannot access local variable", "division by zero")
def skipped_step(hit: Hit) -> Diagnosis | None:
    """A variable is unset, or a count is zero, because the step that sets it failed inside `try`."""
    lines = hit.case.log.lines
    earlier = " ".join(line.text for line in lines[max(0, hit.match.first - _ONE_EPOCH) : hit.match.first])
    skipped = re.search(_SKIPPED, earlier)
    places = hit.case.code_faults(SwallowedException)
    if not (hit.case.may_be_torch and (skipped or places or hit.case.reported(_SILENT_HANDLER))):
        return None
    message = "a step failed inside `try`, the handler went on, and a later line needs that step's result"
    advice = "fix the error that was caught; and `continue` or re-raise in the handler"
    return SwallowedException.likely(message, advice).at(*places[:1]).ranked(Standing.WEAK)
