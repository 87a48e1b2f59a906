"""Find the exceptions in a log, each with the frames that led to it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from torchtriage.logs.frames import parse_frame, parse_listed
from torchtriage.model.failure import Failure, Frame
from torchtriage.model.log import Line

TRIGGERS = ("traceback", 'file "', 'file \\"', "error:", "exception:", "exception ignored", "keyboardinterrupt")
_ANOTHER_RECORD = re.compile(
    r"\[[EWF]\d{0,4} |[EWIF]\d{4} \d\d:|slurmstepd|srun: |\S{1,300}\.py:\d{1,7}: \w{0,40}Warning: "
)
# What Python and libraries print before a traceback that they go on from.
_GOES_ON = ("Exception ignored", "Error in atexit", "--- Logging error ---", "WON'T CONVERT", "Triton is not available")

_HEADING = re.compile(r"Traceback ?(?:\(most recent call|of forward call)")
_MODULE = r"(?:(?:[a-z_]\w{0,40}|PIL|OpenSSL)\.)"
_TYPE = rf"{_MODULE}{{0,8}}" + r"_?(?:[A-Z]\w{0,60}(?:Error|Exception)|Exception|StopIteration|KeyboardInterrupt)"
_EXCEPTION = re.compile(
    rf"(?<![A-Za-z0-9.])({_TYPE})(?:\(\w{{1,60}}\)| \(see above for traceback\))?(?:\*\*)? ?:(?!:)(.*)"
)
_BARE_EXCEPTION = re.compile(rf"[\s`*_]{{0,8}}(?:E\s{{1,8}})?({_TYPE})[\s`*]{{0,8}}()$")
_ANY_EXCEPTION = re.compile(
    rf"({_MODULE}{{1,8}}(?:[A-Z]\w{{0,60}}|(?:gai)?error|timeout)|[A-Z][a-z]{{1,20}}[A-Z]\w{{1,60}})(?:: (.*))?$"
)
# Without a traceback, only its module or its ending tells another exception from a logger's name.
_FROM_ERRORS = re.compile(
    rf"({_MODULE}{{1,8}}(?:(?:errors?|exceptions)\.[A-Z]\w{{1,60}}|error|[A-Z]\w{{0,60}}(?:Invalid|NotFound))): (.*)"
)
_REPORTED = re.compile(r"Exception Type:\W{1,4}([\w.]{1,200})\W{1,8}Exception Message:[* ]{1,4}(.*)")  # by ComfyUI
_NOT_RAISED = re.compile(r"\bexcept\b|Warning: |\bWARN(?:ING)?\b|\b(?:INFO|DEBUG)\b|^\s{0,40}(?:#|class |def )")
_METRIC = re.compile(r"\s{0,8}(?:tensor\()?\d{1,9}\.\d")
_WRAPPER = re.compile(
    r"Caught \w+ in (?:DataLoader worker|replica|pin memory)|Process \d+ terminated with the following"
)
_CHAIN = re.compile(r"During handling of the above exception|was the direct cause of the following")
_LONGEST_MESSAGE = 12
_LONGEST_DIGRESSION = 60  # lines between a frame and what follows it


class _Traceback:
    def __init__(self, start: int, ignored: bool = False, headed: bool = False) -> None:
        self.start = self.last = start
        self.ignored, self.headed = ignored, headed
        self.frames: list[Frame] = []


class _StreamParser:
    def __init__(self, lines: Sequence[Line], listings: set[int]) -> None:
        self._lines, self._listings = lines, listings
        self._open: _Traceback | None = None
        self._chained = False
        self._ignored_at = self._hook_at = -9
        self._in_message = False
        self.errors: list[Failure] = []

    def read(self, index: int) -> None:
        line = self._lines[index]
        if self._open and (index - self._open.last > _LONGEST_DIGRESSION or line.skipped > _LONGEST_DIGRESSION):
            self.close()
        text = line.text
        if "Traceback" in text and _HEADING.search(text):
            self._begin(index, text)
        elif frame := parse_frame(text):
            self._open = self._open or _Traceback(index)
            self._open.frames.append(frame)
            self._open.last = index
        elif not (self._take_source(index, text) or self._take_exception(index, text)):
            self._take_prose(index, text)
            return
        self._in_message = bool(self.errors) and self.errors[-1].at == index and ":" in text

    def close(self) -> None:
        """End a traceback whose exception is missing, as in a paste that was cut short."""
        if self._open and self._open.frames:
            self._finish("", "", self._open.last)
        self._open = None

    def _begin(self, index: int, text: str) -> None:
        if self._open and self._open.headed and len(self._open.frames) < 2 and index - self._open.last < 3:
            return  # two processes printing at once
        self.close()
        ignored = "of forward call" in text or index - self._ignored_at < 3
        self._open = _Traceback(index, ignored, headed=True)

    def _take_source(self, index: int, text: str) -> bool:
        if not self._open or not self._open.frames:
            return False
        frame = self._open.frames[-1]
        if index - self._open.last < 5 and (listed := parse_listed(text)):
            number, code, failing = listed
            if failing or (text.startswith("│") and number == frame.line):
                self._open.frames[-1] = replace(frame, line=frame.line or number, source=code)
            else:
                self._listings.add(index)
        elif index == self._open.last + 1 and not frame.code and _could_be_code(text):
            self._open.frames[-1] = replace(frame, source=text.strip(" \t`"))
        else:
            return False
        self._open.last = index
        return True

    def _take_exception(self, index: int, text: str) -> bool:
        match = None
        if (
            "Exception Message" in text
            and index
            and (typed := _REPORTED.search(f"{self._lines[index - 1].text} {text}"))
        ):
            self._finish(typed[1], typed[2], index)
            return True
        if "Error" in text or "Exception" in text or "StopIteration" in text or "KeyboardInterrupt" in text:
            match = _EXCEPTION.search(text[:2000])
            expected = self._open is not None and not text[: match.start() if match else 0].strip(" \t`*_E")
            if match and not expected and (_NOT_RAISED.search(text[: match.start() + 1]) or _METRIC.match(match[2])):
                return False
            if not match and self._open and self._open.frames:
                match = _BARE_EXCEPTION.match(text)
        if not match and self._open and self._open.frames and index - self._open.last < 3:
            match = _ANY_EXCEPTION.match(text)
        if not match and (named := _FROM_ERRORS.match(text)) and not _METRIC.match(named[2]):
            match = named
        if not match:
            return False
        self._finish(match[1], _unwrapped(text[match.start(2) :]) if match[2] else "", index)
        return True

    def _take_prose(self, index: int, text: str) -> None:
        if any(mark in text for mark in _GOES_ON):
            self._ignored_at = index
        elif "exception" in text and _CHAIN.search(text):
            self._chained = True
        elif text.startswith("Original exception was:") and self.errors and self.errors[-1].start > self._hook_at >= 0:
            del self.errors[-1]  # `sys.excepthook` failed as it printed the exception that follows
        elif text.startswith("Error in sys.excepthook"):
            self._hook_at = index
        elif self._in_message:
            error = self.errors[-1]
            ended = bool(error.message) and (not text.strip() or bool(_ANOTHER_RECORD.match(text)))
            if not (ended or text.lstrip().startswith("```") or index - error.at > _LONGEST_MESSAGE):
                self.errors[-1] = replace(error, message=f"{error.message}\n{text.strip()}".strip(), end=index)
                return
        self._in_message = False

    def _finish(self, type_name: str, message: str, index: int) -> None:
        traceback = self._open or _Traceback(index)
        outer = self.errors[-1] if self.errors else None
        earlier, frames = outer if self._chained else None, tuple(traceback.frames)
        error = Failure(type_name, message, frames, earlier, traceback.ignored, traceback.start, index, index)
        in_finalizer = bool(error.frames) and error.frames[0].function == "_run_finalizers"
        if in_finalizer or (
            outer and outer.ignored and (self._chained or (not error.frames and index - outer.at == 1))
        ):
            error = replace(error, ignored=True)
        if outer and error.frames and self._quotes(outer, error):
            self.errors.pop()
            error = replace(
                error,
                type=error.type or outer.type,
                message=error.message if error.type else outer.message,
                frames=outer.frames + error.frames,
                start=outer.start,
                at=error.at if error.type else outer.at,
                chained_to=outer.chained_to,
            )
        self.errors.append(error)
        self._open, self._chained = None, False

    def _quotes(self, outer: Failure, inner: Failure) -> bool:
        """Return whether a message holds the traceback of a worker, a replica or a child process."""
        if outer.message.endswith(":") and self._lines[outer.at].number == self._lines[inner.start].number:
            return inner.start == outer.at + 1
        return inner.start - outer.end <= 3 and bool(_WRAPPER.search(outer.message))


def _could_be_code(text: str) -> bool:
    if not text.strip(" \t│`."):
        return False
    if text.startswith("    ") and not _EXCEPTION.match(text.lstrip()):
        return True
    # The indentation is lost.
    exception = _EXCEPTION.search(text[:2000]) or _BARE_EXCEPTION.match(text) or _ANY_EXCEPTION.match(text)
    return not exception or text.lstrip().startswith("raise ")


def find_errors(lines: Sequence[Line]) -> tuple[list[Failure], set[int]]:
    """The exceptions, and the lines that only list source code."""
    errors: list[Failure] = []
    listings: set[int] = set()
    for _, indexes in groupby(range(len(lines)), key=lambda index: lines[index].stream):
        parser = _StreamParser(lines, listings)
        for index in indexes:
            parser.read(index)
        parser.close()
        errors += parser.errors
    return errors, listings


def _unwrapped(message: str) -> str:
    """Return a message without the markdown around it. Its own backticks come in pairs, and stay."""
    bare = message.strip(" \t*")
    return bare.strip("` ") if bare.count("`") % 2 or "`" not in bare.strip("`") else bare
