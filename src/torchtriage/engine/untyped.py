"""Messages that people and applications pass on without their exception."""

import re
from collections.abc import Iterator

from torchtriage.engine.case import Case, Hit
from torchtriage.engine.signs import Weight, prose, sign_in
from torchtriage.model.failure import Failure

_LAST_LINES = 8  # of a report, among which its author has put the message
_LONGEST = 2000  # characters of a message
_LONGEST_LABEL = 200  # characters before a message, as in "path/to/utils.py:170: RuntimeWarning: "
_TYPES = (
    (r"has no attribute", "AttributeError"),
    (r"\(\) (?:got|takes|missing) |unexpected keyword|object is not|is not iterable", "TypeError"),
    (r"No module named|No package metadata", "ModuleNotFoundError"),
    (r"cannot import name|DLL load failed|undefined symbol", "ImportError"),
    (r"\[(?:Errno|WinError) 2\]", "FileNotFoundError"),
    (r"^name \S+ is not defined", "NameError"),
)
_LEAD_IN = r"(?i)^\W{0,8}(?:exception during processing|error occurred when executing \S{1,80}|error)\b[\s!:\]]{0,8}"
_GOES_ON = r"""(?xi) \w(?:ing|ue)\ without | fall(?:ing)?\ ?back | skip | optional | from\ scratch | instead | retry
    | \b(?:info|debug|will)\b | [,.;]\ using\b | ^0\s"""


def untyped_errors(case: Case) -> Iterator[Failure]:
    """Yield the last lines of a report as exceptions, the last first. Python's own wordings tell their types."""
    lines = case.log.lines
    if case.is_job_log or case.timelines.have_steps or any(error.type for error in case.log.errors):
        return
    traced = {index for error in case.log.errors for index in range(error.start, error.at + 1)}
    filled = [index for index, line in enumerate(lines) if line.text.strip(" `") and index not in traced]
    spoken = {index for index in filled if prose.is_spoken(lines[index])}
    # Programs print sentences too. After one that may be a lead-in, only the very last line is taken for the message.
    is_introduced = any(prose.introduces(lines[index]) for index in filled[:1])
    reported = filled[1:] if spoken or traced else filled[1:][-1:] if is_introduced else []
    for index in filled[::-1][:_LAST_LINES]:
        line, hit = lines[index], case.hit_at(index)
        is_error = sign_in(line, Weight.ERROR)
        if line.stamped and not is_error:
            return  # the program went on from whatever stands above
        is_message = is_error or (index in reported and not re.search(_GOES_ON, line.opening))
        is_a_commands = re.match(r"(?!error)[a-z]{2,8}: ", line.text)  # a script goes on after one
        is_warning = hit.is_warning or case.hit_at(index, min(len(line.text), _LONGEST_LABEL)).is_warning
        if is_message and index not in spoken and not (is_warning or hit.is_source_code or is_a_commands):
            yield _raised(index, hit)


def _raised(index: int, hit: Hit) -> Failure:
    message = re.sub(_LEAD_IN, "", hit.line.text[:_LONGEST].strip(" \t`"))
    if shown := re.fullmatch(r"(\w+Error)\((?:\d+, )?['\"](.*)['\"]\)", message):  # as `repr` has it
        name, message = shown.groups()
    else:
        name = next((name for pattern, name in _TYPES if re.search(pattern, message)), "Exception")
    return Failure(name, message, hit.frames, start=index, at=index, end=index)
