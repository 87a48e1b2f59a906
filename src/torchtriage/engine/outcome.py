"""The verdict on a log in which no rule found a failure. `ok` has to be earned, so the questions come in this order:

1. Is there a sign of failure that the job did not go on from? Then it `failed`, of an unrecognized cause.
2. Was part of the input not read, does a person describe a problem, or does the ending leave a doubt? Then `unknown`.
3. Does the text show a job at work or finishing? Only then is it `ok`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from torchtriage.engine.case import LONGEST_HEADLINE, Case, Hit
from torchtriage.engine.progress import FAR, FEW_STEPS, MANY_STEPS, NEAR, Timeline
from torchtriage.engine.signs import TROUBLE, Sign, Weight, prose, sign_in
from torchtriage.engine.survival import went_on
from torchtriage.model.diagnosis import Unrecognized
from torchtriage.model.log import Line
from torchtriage.model.report import Report

_FIGURE = re.compile(r"""(?i)\b(\w{1,40})['"]? ?[:=] {0,2}(nan\b|-?\d)""")
_BUFFERED_STEPS = 1000  # more lines than Python's usual buffers hold


def with_outcome(report: Report, case: Case) -> Report:
    """Settle the verdict of a report that has no cause."""
    timelines, hit_at = case.timelines.values(), _locator(case)
    signs = [each for timeline in timelines for each in _open_signs(case, timeline, _last_signs(timeline, hit_at))]
    if failures := [(hit, sign) for hit, sign in signs if sign.weight > Weight.TROUBLE]:
        hit, sign = min(failures, key=lambda failure: failure[1].weight < Weight.DEATH)
        cause = Unrecognized.certain(f"{sign.meaning}: {hit.evidence().text[:LONGEST_HEADLINE]}").citing(hit.evidence())
        cause = cause.noting("no known cause fits, and the log does not show that the job went on")
        cause = cause.blaming(() if hit.line.rank is None else (hit.line.rank,))
        return replace(report, verdict="failed", findings=(cause.finding(), *report.findings))
    if not case.log.complete:
        return replace(report, summary="the part that was read shows no failure")
    spoken = (hit_at(line) for timeline in timelines for line in _spoken_lines(timeline))
    if words := next((hit for hit in spoken if hit and not hit.is_warning), None):
        return _citing(report, words, "this reads as a report that lacks the error; give the job's output")
    if signs:
        return _citing(report, signs[-1][0], "the log shows no clear failure, but no work is seen after the line above")
    lost = (hit_at(line) for timeline in timelines for line in _turned_nan(timeline))
    if figure := next(filter(None, lost), None):
        return _citing(report, figure, "the log shows no clear failure, but a figure in it has turned NaN")
    if not any(timeline.steps or timeline.finish for timeline in timelines):
        return replace(report, summary="the text shows no failure, but neither a job at work nor one that finished")
    summary = "the log shows no failure (a job that hangs, or is killed from outside, may print none)"
    return replace(report, verdict="ok", summary=summary)


def _turned_nan(timeline: Timeline) -> Iterator[Line]:
    """Yield the last line of each figure that had been a number, and has been NaN the last few times."""
    printed = defaultdict(list)
    for line in timeline.lines[-FAR:]:
        for name, value in _FIGURE.findall(line.opening):
            printed[name].append((value.lower() == "nan", line))
    for values in printed.values():
        if not values[0][0] and all(is_nan for is_nan, _ in values[-FEW_STEPS:]):
            yield values[-1][1]


def _citing(report: Report, hit: Hit, summary: str) -> Report:
    note = f"{hit.line.file}:{hit.line.number}: {hit.evidence().text}"
    return replace(report, summary=summary, notes=(*report.notes, note))


def _locator(case: Case) -> Callable[[Line], Hit | None]:
    """Return a function that places a line, unless it is part of an exception: the rules found those survived."""
    judged: set[int] = set()
    for error in case.log.errors:  # one that Python ignored comes with a heading, and with all of its message
        judged.update(range(error.start - 2, error.end + 1) if error.ignored else range(error.start, error.at + 1))
    indexes = {line.order: index for index, line in enumerate(case.log.lines) if index not in judged}
    return lambda line: case.hit_at(indexes[line.order]) if line.order in indexes else None


def _last_signs(timeline: Timeline, hit_at: Callable[[Line], Hit | None]) -> list[tuple[Hit, Sign, int]]:
    """Return a file's signs, with their distances from its end. Further up, only the graver ones can matter."""
    signs = []
    for distance, line in enumerate(reversed(timeline.lines)):
        steps = timeline.steps.after(line)
        if line.superseded or steps >= _BUFFERED_STEPS or timeline.flushed_steps.after(line) >= MANY_STEPS:
            break
        least = Weight.GIVING_UP if steps >= MANY_STEPS else Weight.ERROR if distance >= NEAR else Weight.TROUBLE
        sign = sign_in(line, least)
        if sign and (hit := hit_at(line)) and not (sign.weight is Weight.ERROR and hit.is_warning):
            signs.append((hit, sign, distance))
    return signs[::-1]


def _open_signs(case: Case, timeline: Timeline, signs: list[tuple[Hit, Sign, int]]) -> Iterator[tuple[Hit, Sign]]:
    """Yield the signs that the job is not seen to go on from. One that leaves only a doubt becomes `TROUBLE`."""
    failing = {hit.line.order for hit, sign, _ in signs if sign.weight > Weight.TROUBLE}
    rest = timeline.counting(lambda line: line.order not in failing)  # "step 7/9 failed" is no step
    steps_elsewhere = not timeline.steps and case.timelines.have_steps
    for hit, sign, distance in signs:
        line = hit.line
        if went_on(rest, line, sign.weight) or (steps_elsewhere and sign.weight is Weight.TROUBLE):
            continue
        if sign.weight is not Weight.ERROR:
            yield hit, sign
        elif not steps_elsewhere:
            outlasted = distance >= FAR and case.is_job_log  # by much output, though of no known kind
            yield hit, TROUBLE if outlasted else sign
        # Standard error, kept apart from the steps: without timestamps, its lines may as well be from the start.
        elif line.stamped and case.timelines.last_step_time:
            if (line.time or 0) >= case.timelines.last_step_time and distance < FAR:
                yield hit, sign
        elif distance < prose.EDGE and not case.timelines.have_finished:
            yield hit, TROUBLE


def _spoken_lines(timeline: Timeline) -> Iterator[Line]:
    """Yield the lines in which a person speaks. Between its steps, a job may print any text as a sample."""
    opening = (line for line in timeline.lines[: prose.EDGE] if not timeline.steps.until(line))
    closing = (line for line in timeline.ending[: -prose.EDGE - 1 : -1] if not timeline.finishes.after(line))
    yield from (line for line in (*opening, *closing) if prose.is_spoken(line))
    if len(timeline.lines) <= NEAR and not timeline.finish:  # an excerpt, of which somebody may say something
        for line in timeline.lines[:1]:
            if prose.is_sentence(line) or (prose.introduces(line) and timeline.steps.after(line) < 2):
                yield line
