"""What a rule can ask about the log as a whole (`Case`) and about the place where its wording matched (`Hit`)."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, cached_property

from torchtriage.engine.matching import Match, SqueezedLog
from torchtriage.engine.progress import Timelines
from torchtriage.engine.signs import prose
from torchtriage.engine.uncaught import timelines_of
from torchtriage.engine.wording import wordings_of
from torchtriage.knowledge.versions import is_older
from torchtriage.model.diagnosis import Diagnosis
from torchtriage.model.failure import Failure, Frame, Shape
from torchtriage.model.log import Log
from torchtriage.model.report import Evidence, Location

_MESSAGE_REACH = 30  # lines after an exception that can still be part of its message
LONGEST_HEADLINE = 200  # characters of an error's own words as a finding's message: two lines of a report
_QUOTE, _QUOTED_BEFORE = 240, 30  # characters of evidence, and of what precedes the wording in it
_LONGEST_PASTE = 120  # lines: people cut a log down to about two screens before they ask about it
_NEARBY = 400  # characters before a wording, in which its line's level or its exception's type would stand
_MESSAGE_LINES, _LONGEST_MESSAGE = 12, 4000  # what a detector searches: enough for any known message, even wrapped
_MOST_ERRORS = 50  # a report shows a few, and a job's later ones repeat the first
_ONE_LINE_ERRORS = (
    "AttributeError",
    "KeyError",
    "ModuleNotFoundError",
    "NameError",
    "TimeoutError",
    "UnboundLocalError",
    "ZeroDivisionError",
)
_TOLERATED = re.compile(
    r"(?i)you can ignore|consider installing|ignoring this choice|error during autotuning|using \w{1,20} fallback"
    r"|accepting this combination|going to /tmp instead"
)
_WARN_CALL = re.compile(r"[\s>]{0,40}[\w.]{0,20}warn\w{0,10}\(")
_OTHER_FRAMEWORKS = (
    r"tensorflow|keras|\bjax|\bpaddle|mxnet|\bcupy|chainer|theano|\bnumba|pycuda|onnxruntime|xgboost|ggml|darknet"
)
_TENSORFLOW_SOURCE = r"(?:tensorflow|external/(?:local_)?xla)/"
_CHATTER = re.compile(
    rf"\b[IW] {_TENSORFLOW_SOURCE}.*|rebuild TensorFlow with|E tensorflow.{{0,200}}factory for plugin"
    r"|Created TensorFlow Lite \w+ delegate"  # MediaPipe's
)
_WARNING = re.compile(r"Warning: |\bWARN(?:ING)?\b(?! ?\] W-)|^\[?W\d{0,4} |\b[IW] tensorflow|\bwarning:|^\[Warning\]")
_SOURCE_CODE = re.compile(
    r"[\s>]{0,40}(?:raise |assert |(?:el)?if .{0,80}[\"']|except )"
    r"|\s{4,40}f?[\"']"
)


class Case:
    """A log under diagnosis."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.facts = log.facts
        self.squeezed = SqueezedLog(log)
        self._error_starts = [error.start for error in log.errors]
        self.said = cache(self._said)

    def hits(self, *templates: str) -> "Iterator[Hit]":
        """Yield every place with one of these wordings."""
        wordings = (wording for text in templates for wording in wordings_of(text))
        return (Hit(self, match) for wording in wordings for match in self.squeezed.find(wording))

    def _said(self, *templates: str) -> "Hit | None":
        """Return the first place with one of these wordings."""
        return next(self.hits(*templates), None)

    def reported(self, pattern: str) -> re.Match[str] | None:
        """Search what a person wrote around the failure: a report's prose, commands and pasted code."""
        return re.search(pattern, self.authors_text, re.I | re.M)

    def logged(self, pattern: str) -> re.Match[str] | None:
        """Search everything. This is only for a program's fixed format, which no ordinary line can resemble."""
        return re.search(pattern, self.text, re.I | re.M)

    def mentions(self, pattern: str) -> re.Match[str] | None:
        """Search the exceptions with their frames, and then what a person wrote."""
        return re.search(pattern, self._failure_text, re.I | re.M)

    @cached_property
    def authors_text(self) -> str:
        traced = {index for error in self.log.errors if error.frames for index in range(error.start, error.at + 1)}
        lines = [line for index, line in enumerate(self.log.lines) if index not in traced]
        return "\n".join(line.text for line in prose.written_by_a_person(lines, self.is_job_log))

    @cached_property
    def _failure_text(self) -> str:
        frames = (f"{frame.file} {frame.function}\n{frame.code}" for error in self.log.errors for frame in error.frames)
        messages = (f"{error.type}: {error.message}" for error in self.log.errors)
        return "\n".join(dict.fromkeys([*frames, *messages, self.authors_text]))

    @cached_property
    def text(self) -> str:
        lines = (line.text for index, line in enumerate(self.log.lines) if index not in self.log.listings)
        return "\n".join(dict.fromkeys(lines))

    @cached_property
    def timelines(self) -> Timelines:
        return timelines_of(self.log)

    @cached_property
    def about_torch(self) -> bool:
        return bool(self.logged(r"torch|DataLoader|\bc10|\baten\b|\bTHC|\.pth\b|\bcuda:\d"))

    @cached_property
    def about_another_framework(self) -> bool:
        """TensorFlow's start-up chatter does not count: TensorBoard brings it into PyTorch's logs."""
        named = self.logged(_OTHER_FRAMEWORKS)
        return bool(named and re.search(_OTHER_FRAMEWORKS, _CHATTER.sub("", self.text), re.I))

    @cached_property
    def may_be_torch(self) -> bool:
        """For failures that any program can have: whether this one may be a PyTorch job's."""
        return self.about_torch or not self.about_another_framework

    @cached_property
    def is_job_log(self) -> bool:
        """As opposed to a report, whose author picked out the lines that matter."""
        lines = self.log.lines
        return len(lines) > _LONGEST_PASTE or (bool(lines) and lines[0].file != lines[-1].file)

    def torch_before(self, release: str) -> bool | None:
        """Return whether the stated torch is older than this, or None if none is stated."""
        installed = self.facts.stack.torch
        return None if installed is None else is_older(installed, release)

    def code_faults(self, *causes: type[Diagnosis]) -> tuple[Location, ...]:
        """Return where the static checks saw one of these causes."""
        return tuple(fault.locations[0] for fault in self.log.code_findings if isinstance(fault, causes))

    def hit_at(self, index: int, column: int = 0) -> "Hit":
        """Return a place in the log at which no wording has matched."""
        return Hit(self, Match(index, index, column, {}))

    def error_at(self, index: int) -> Failure | None:
        """Return the exception whose traceback or message holds this line."""
        position = bisect_right(self._error_starts, index) - 1
        if position < 0:
            return None
        error, lines = self.log.errors[position], self.log.lines
        if lines[error.at].stream != lines[index].stream or index > error.at + _MESSAGE_REACH:
            return None
        return None if any(line.skipped for line in lines[error.at + 1 : index + 1]) else error


class Hit:
    """A place where a wording matched."""

    def __init__(self, case: Case, match: Match) -> None:
        self.case, self.match = case, match
        self.line = case.log.lines[match.first]

    def __getitem__(self, name: str) -> str:
        """Return a value of the wording, or "" where this wording has none."""
        return self.match.values.get(name, "")

    def number(self, name: str) -> int | None:
        return int(self[name]) if re.fullmatch(r"-?\d{1,19}", self[name]) else None

    def shape(self, name: str) -> Shape | None:
        return tuple(map(int, re.findall(r"-?\d{1,19}", self[name]))) if self[name] else None

    @cached_property
    def error(self) -> Failure | None:
        """The exception that this is the message of."""
        error = self.case.error_at(self.match.first)
        inside = error is not None and (error.at <= self.match.last or not error.type)
        if not error or not inside:
            return None
        if self.match.first > error.at and (error.ignored or error.type in _ONE_LINE_ERRORS) and error.message.strip():
            return None
        return error if self.match.first <= error.end or not self.is_warning else None

    @property
    def has_traceback(self) -> bool:
        return bool(self.error and self.error.frames)

    @cached_property
    def is_warning(self) -> bool:
        """Whether the words are part of a warning, or of a complaint that its library goes on from."""
        lines, index = self.case.log.lines, self.match.first
        error = self.case.error_at(index)
        if error and error.at == index and error.type:
            return False
        if _WARNING.search(self.line.text[max(0, self.match.column - _NEARBY) : self.match.column + len("Warning:")]):
            return "NCCL WARN" not in self.line.text
        before = [line.text for line in lines[max(0, index - 2) : index]]
        in_message = error is not None and error.type not in _ONE_LINE_ERRORS and index <= error.end
        if not in_message and _TOLERATED.search(self.line.opening):
            return True
        heading = next((text for text in reversed(before) if text), "")
        if not in_message and heading.endswith(":") and (_TOLERATED.search(heading) or _WARNING.match(heading)):
            return True
        if heading.endswith("state dict do not match exactly"):  # OpenMMLab loads what fits, and lists the rest
            return self.line.text.startswith(("size mismatch", "unexpected key", "missing keys"))
        return any(text.endswith("Warning:") for text in before)

    @property
    def is_source_code(self) -> bool:
        """Whether the words are in a line of code, which may never have run."""
        text, error = self.line.opening, self.case.error_at(self.match.first)
        if _WARN_CALL.match(text):
            return True
        if "Error: " in text or "Assertion " in text:
            return False
        if error and error.type and self.match.last < error.at:
            quoted = any(frame.code and text.rstrip("│ ").endswith(frame.code) for frame in error.frames)
            return quoted or bool(_SOURCE_CODE.match(text))
        in_message = error and error.type and error.at <= self.match.first <= error.end
        return bool(_SOURCE_CODE.match(text)) and not in_message

    @cached_property
    def frames(self) -> tuple[Frame, ...]:
        if self.error and self.error.frames:
            return self.error.frames
        # The error is only in the title, or the traceback lost its last line.
        headless = (
            error.frames for error in self.case.log.errors[:_MOST_ERRORS] if not error.type and not error.ignored
        )
        return next(headless, ())

    @cached_property
    def is_foreign(self) -> bool:
        """Whether another framework raised this."""
        if self.error:
            origin = " ".join([self.error.type, *(frame.package or "" for frame in self.frames[-2:])])
            if re.search(_OTHER_FRAMEWORKS, origin) and not any(frame.package == "torch" for frame in self.frames[-2:]):
                return True
        if re.search(rf"\b[IWEF] {_TENSORFLOW_SOURCE}|\[[EW]:onnxruntime", self.line.opening):
            return True
        return not self.case.about_torch and self.case.about_another_framework

    def within(self, pattern: str, innermost: int = 0) -> bool:
        """Return whether a frame's file, function or code matches, among all frames or the `innermost` few."""
        frames = self.frames[-innermost:]
        return any(re.search(pattern, f"{frame.path}:{frame.function}: {frame.code}") for frame in frames)

    @property
    def user_frame(self) -> Frame | None:
        """The innermost frame of the user's code, or failing that, of a library other than torch."""
        inner_first = [frame for frame in reversed(self.frames) if not frame.is_entry_point]
        own = next((frame for frame in inner_first if frame.package is None), None)
        return own or next((frame for frame in inner_first if frame.package not in ("torch", "python")), None)

    @property
    def code(self) -> str:
        """The line that called into torch."""
        callers = (frame.code for frame in reversed(self.frames) if frame.package not in ("torch", "python"))
        return next(callers, "")

    @property
    def in_replica(self) -> bool:
        """Whether this was raised while DataParallel ran a replica."""
        said = self.case.said("Error in replica {n:int}", "Caught StopIteration in replica")
        return bool(said) or self.within(r"parallel_apply|data_parallel\.py")

    @property
    def message(self) -> str:
        """The lines that the wording is in, and the rest of the exception's message."""
        last = max(self.match.last, min(self.error.end, self.match.last + _MESSAGE_LINES) if self.error else 0)
        lines = self.case.log.lines[self.match.first : last + 1]
        return " ".join(line.text for line in lines)[max(0, self.match.column - _NEARBY // 2) :][:_LONGEST_MESSAGE]

    def evidence(self, count: int = 1) -> Evidence:
        """Return a quotation that starts at, or shortly before, the wording."""
        text = " ".join(line.text for line in self.case.log.lines[self.match.first : self.match.last + 1])
        start = 0 if self.match.column < _QUOTE // 3 else text.rfind(" ", 0, self.match.column - _QUOTED_BEFORE) + 1
        start = max(start, self.match.column - _QUOTE // 3)
        quoted = " ".join(text[start : start + _QUOTE].split())
        return Evidence(quoted, self.line.file, self.line.number, count)
