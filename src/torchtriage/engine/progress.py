"""Where a log shows a job at work, and where it says that the job is over. `survival.py` has the overview."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from torchtriage.engine.signs import prose
from torchtriage.model.log import Line

FEW_STEPS = 3  # fewer can be a progress bar that closes, or lines that were already on their way
SEVERAL_STEPS = 6  # what it takes where the text gives no other hint that the job went on
MANY_STEPS = 50  # more than other processes print before they notice that one has died
NEAR, FAR = 20, 60  # lines from the end: a launcher or a tracker prints up to a screenful after a job has ended
_SHORTEST_SERIES = 5  # fewer rows of figures may be settings

_STEP = re.compile(
    r"""
      (?<!--)\b(?:epoch|step|iter(?:ation)?|batch|update|episode|round)s?\W{1,4}\d{1,9}
      (?:\ ?/\ ?\d|\ of\ \d|.{0,200}\d\.\d)
    | (?:loss|acc(?:uracy)?|ppl|perplexity|reward|score|\bmAP|IoU|\bAUC|BLEU|\bWER|F1|PSNR|\bPrec|Recall)
      (?:[/_@-]?(?:top)?\d{1,3})?\W{1,12}(?:value\W{1,4})?\d{0,9}\.\d
    | [1-9][0.]{0,12}\ ?(?:it/s|s/it|s/step|[a-z]{4,12}/s(?:ec)?\b) | \d%\| | \bdone\ \d{1,9}/\d
    | HTTP/[\d.]{1,3}"\ 2\d\d | \bexecuted\ in\ \d     # a server's request
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Slurm calls each command of a job a step, and W&B lists the last metrics after a crash too.
_NOT_THE_JOBS = re.compile(r"\b(?:srun|slurmstepd\S{0,80}|wandb): |\*\*\* STEP ")
_START_UP = re.compile(r"\| {1,8}0/\d|\?it/s|B/s|\b(?:Downloading|Loading|Fetching)\b.{0,80}%\|")
_DECIMAL = re.compile(r"(?<![\w.:])\d{1,6}\.\d{2,20}(?![\d.])")  # and not a time or a version
_FIGURES = re.compile(r"[\d\s.e+-]+")
_FINISH = re.compile(
    r"""
      ^.{0,70}\b(?:   # after no more than a logger's prefix
          (?:training|run|job|testing|evaluation|inference|prediction)\ (?:is\ |has\ )?
          (?:complete|finished|done|succeeded)(?!d?:?\ \d{1,9}\ ?[/%])   # and not "done 11/4952"
        | (?:completed|finished)\ successfully | finished\ training
        | train_runtime | max_(?:epochs|steps)=\d{1,9}`?\ reached   # Trainer; Lightning
      )
    | ^\W{0,4}(?:done|finished)\W{0,4}$
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_SUCCESS = re.compile(
    r"""
      \bexit(?:ed)?[\ _]?(?:with\ )?(?:code|status)\W{1,3}0\b(?!:[1-9]) | \bexits\ successfully
    | \bstate\W{1,3}COMPLETED
    | \bsuccessfully\ (?:completed|finished) | \bprocess\ to\ finish\W{1,5}success | ^=.{0,80}\b\d{1,6}\ passed\b
    """,
    re.VERBOSE | re.IGNORECASE,
)
BAR = re.compile(r"\d(?:it/s|s/it)")
_BAR_POSITION = re.compile(r".{0,200}\| \d{1,12}/\d{1,12} \[")
_LOG_RECORD = re.compile(r"^.{0,120}\b(?:INFO|DEBUG)\b|^I\d{4} ")


def is_step(line: Line) -> bool:
    """Return whether a line tells of a step, a metric or a rate. "epoch: 10" does not, and nor does a sentence."""
    return bool(_STEP.search(line.opening)) and not (_is_no_work(line) or prose.is_sentence(line))


def _is_no_work(line: Line) -> bool:
    return bool(_START_UP.search(line.opening) or _NOT_THE_JOBS.search(line.opening))


def is_finish(line: Line) -> bool:
    return bool(_FINISH.search(line.opening) or _SUCCESS.search(line.opening)) and not prose.is_sentence(line)


def _series_in(lines: Sequence[Line]) -> list[Line]:
    """Return the lines that recur with ever new figures."""
    series: dict[str, dict[tuple[str, ...], Line]] = defaultdict(dict)
    for line in lines:
        if (figures := _DECIMAL.findall(line.opening)) and not _is_no_work(line):
            series[_FIGURES.sub("", line.opening)][tuple(figures)] = line
    recurring = (line for rows in series.values() if len(rows) >= _SHORTEST_SERIES for line in rows.values())
    return sorted(recurring, key=lambda line: line.order)


class Tally:
    """Some of a file's lines, with running totals, so that each of many errors is quick to judge.

    In a long log, a line also stands for those that were passed over just before it.
    """

    def __init__(self, lines: Iterable[Line], weigh: Callable[[Line], int] = lambda line: 1) -> None:
        self.lines = list(lines)
        self._totals = [0, *accumulate(weigh(line) * (1 + line.skipped) for line in self.lines)]

    def __bool__(self) -> bool:
        return bool(self.lines)

    def until(self, line: Line) -> int:
        return self._totals[bisect_right(self.lines, line.order, key=lambda each: each.order)]

    def after(self, line: Line) -> int:
        return self._totals[-1] - self.until(line)


@dataclass(frozen=True)
class Timeline:
    """One file's lines in their order, with its steps and finishes."""

    lines: Sequence[Line]
    steps: Tally
    steps_are_guessed: bool
    """No line names a step, so rows of figures stand in for them. They may as well be a printed tensor."""
    counts: Callable[[Line], bool] = lambda line: True

    @classmethod
    def of(cls, lines: Sequence[Line]) -> "Timeline":
        named = list(filter(is_step, lines))
        positions = [_BAR_POSITION.match(line.opening) for line in named[-2:]]
        if len(positions) == 2 and positions[0] and positions[1] and positions[0][0] == positions[1][0]:
            named.pop()  # a bar is drawn once more when it closes, whatever happened in between
        steps = Tally(named or _series_in(lines))
        return cls(lines, steps, bool(steps) and not named)

    def counting(self, counts: Callable[[Line], bool]) -> "Timeline":
        """Return the same lines, of which only these can be steps or finishes."""
        steps = Tally(filter(counts, self.steps.lines))
        return replace(self, steps=steps, counts=lambda line: counts(line) and self.counts(line))

    @cached_property
    def steps_by_process(self) -> dict[int, Tally]:
        steps = defaultdict(list)
        for line in self.steps.lines:
            steps[line.stream].append(line)
        return {stream: Tally(lines) for stream, lines in steps.items()}

    @cached_property
    def flushed_steps(self) -> Tally:
        """The steps that tqdm or `logging` printed, which never wait in a buffer."""
        return Tally(line for line in self.steps.lines if BAR.search(line.opening) or _LOG_RECORD.search(line.opening))

    @cached_property
    def finishes(self) -> Tally:
        return Tally(filter(is_finish, filter(self.counts, self.lines)))

    @cached_property
    def successes(self) -> Tally:
        """The finishes that a launcher or a scheduler reports. A script can say "done" whatever happened."""
        return Tally(line for line in self.finishes.lines if _SUCCESS.search(line.opening))

    @cached_property
    def ending(self) -> list[Line]:
        """The lines after the last step."""
        last_step = self.steps.lines[-1].order if self.steps else -1
        return [line for line in self.lines if line.order > last_step]

    @cached_property
    def finish(self) -> Line | None:
        """The line that says that the job is done, and that no step follows."""
        return next(filter(is_finish, filter(self.counts, (*self.steps.lines[-1:], *self.ending))), None)

    @cached_property
    def last_step_time(self) -> float | None:
        """The latest timestamp of a step, if the last one has its own."""
        stamps = (step.time or 0 for step in self.steps.lines[-MANY_STEPS:] if step.stamped)
        return max(stamps) if self.steps and self.steps.lines[-1].stamped else None

    def predates(self, line: Line) -> bool:
        """Return whether timestamps show that the last step was taken before this line, wherever it stands."""
        latest = self.last_step_time
        return line.time is not None and latest is not None and latest < line.time - 1  # a stamp may lack fractions


class Timelines(dict[str, Timeline]):
    """The timelines by file. A job often keeps its steps in one file, and its errors in another."""

    @cached_property
    def have_steps(self) -> bool:
        return any(timeline.steps for timeline in self.values())

    @cached_property
    def have_finished(self) -> bool:
        return any(timeline.steps and timeline.finish for timeline in self.values())

    @cached_property
    def last_step_time(self) -> float:
        return max(timeline.last_step_time or 0 for timeline in self.values())

    def steps_may_follow(self, line: Line) -> bool:
        """Of another file's lines, the order is not known, so any steps there count."""
        return any(
            (timeline.steps.after(line) if file == line.file else len(timeline.steps.lines)) >= FEW_STEPS
            for file, timeline in self.items()
        )

    def are_over_at(self, line: Line) -> bool:
        """Return whether the job had taken its steps and finished before this line."""
        timeline = self[line.file]
        return bool(timeline.finish and timeline.finish.order < line.order) if timeline.steps else self.have_finished
