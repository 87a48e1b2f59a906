"""Apply every rule, and account for the exceptions that none of them knows.

Several detectors may answer on one line. A cause then replaces those that it `outranks`, and any echo or sign. Answers
that are only possible become its alternatives. `ranking.py` decides between different lines.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torchtriage.engine.case import LONGEST_HEADLINE, Case, Hit
from torchtriage.engine.matching import Match
from torchtriage.engine.ownership import who_raised
from torchtriage.engine.quoted_errors import is_only_mentioned
from torchtriage.engine.rules import Rule, on_unknown
from torchtriage.engine.untyped import untyped_errors
from torchtriage.engine.wording import squeeze
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized
from torchtriage.model.failure import Failure
from torchtriage.strings import without_digits

_MOST_VARIANTS = 100  # past so many differing matches of a rule, the rest are taken to mean the same as the last
_TELLING_FRAMES = 4  # the innermost; outer ones differ between ranks and threads without changing the answer
_TELLING_LENGTH = 600  # characters of a message, which hold all of the allocator's figures
_REPEATED_LENGTH = 24  # squeezed characters: a title keeps at least the first few words of a message


@dataclass(frozen=True)
class Candidate:
    """A diagnosis at one place in the log. Within a warning, an error's words have only a warning's `standing`."""

    diagnosis: Diagnosis
    hit: Hit
    standing: Standing
    known: bool = True
    """False for an exception that no rule matched."""

    @property
    def is_failure(self) -> bool:
        return self.standing not in (Standing.WARNING, Standing.NOTICE)


def find_candidates(case: Case, rules: Sequence[Rule]) -> list[Candidate]:
    found: list[Candidate] = []
    quoted: list[Candidate] = []
    untyped = {error.at: error for error in untyped_errors(case)}
    for rule in rules:
        for candidate in _apply(rule, case, untyped):
            (quoted if candidate.hit.is_source_code and not rule.in_code else found).append(candidate)
    found = _reconciled(found)
    claimed = {candidate.hit.error.at for candidate in found if _claims(candidate) and candidate.hit.error}
    for candidate in _reconciled(quoted):
        error = case.error_at(candidate.hit.match.first)
        if error and error.at not in claimed and _completes(candidate, error):
            found.append(candidate)
            claimed.add(error.at)
    unknown = [each for error in case.log.errors if error.at not in claimed for each in _unknown(case, error)]
    if all(isinstance(each.diagnosis, Unrecognized) or each.standing == Standing.NOTICE for each in found):
        guessed = next(filter(None, (_guesses(_hit(case, Match(at, at, 0, {}), untyped)) for at in untyped)), [])
        guessed = [replace(each, diagnosis=each.diagnosis.hedged(), standing=Standing.FALLBACK) for each in guessed]
        found = _reconciled([*found, *guessed]) if guessed else found
    return [*found, *(candidate for candidate in unknown if not is_only_mentioned(candidate.hit))]


def _reconciled(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Settle between the detectors that answer on each line."""
    by_line: defaultdict[int, list[Candidate]] = defaultdict(list)
    for candidate in sorted(candidates, key=lambda each: (each.hit.match.first, each.diagnosis.id)):
        by_line[candidate.hit.match.first].append(candidate)
    kept = []
    for rivals in by_line.values():
        possible = [each.diagnosis for each in rivals if each.diagnosis.confidence == "possible"]
        answers = [each for each in rivals if each.diagnosis.confidence != "possible"]
        outranked = tuple(kind for each in answers for kind in each.diagnosis.outranks)
        if any(each.standing <= Standing.FALLBACK and not isinstance(each.diagnosis, Unrecognized) for each in answers):
            outranked += (Unrecognized,)
        for each in (each for each in answers if not isinstance(each.diagnosis, outranked)):
            others = [other for other in possible if other.id != each.diagnosis.id]
            kept.append(replace(each, diagnosis=each.diagnosis.or_else(*others)) if others else each)
    return kept


def _completes(candidate: Candidate, error: Failure) -> bool:
    """A line such as `raise RuntimeError("...")` counts only where the paste cut off the message that it raised."""
    line = candidate.hit.line.text
    return error.at - candidate.hit.match.first in (0, 1) and squeeze(error.message.partition("\n")[0]) in squeeze(line)


def _claims(candidate: Candidate) -> bool:
    """Return whether this accounts for its exception. An echo or a warning that merely follows one does not."""
    error, match = candidate.hit.error, candidate.hit.match
    if error is None or candidate.standing in (Standing.NOTICE, Standing.SIGN):
        return False
    bare = candidate.hit.case.log.lines[error.at].text.rstrip().endswith(":")  # the message starts on the next line
    return candidate.standing <= Standing.WEAK or match.first <= error.at + (2 if bare else 0)


def _hit(case: Case, match: Match, untyped: Mapping[int, Failure]) -> Hit:
    hit = Hit(case, match)
    if match.first in untyped:
        hit.error = untyped[match.first]
    return hit


def _apply(rule: Rule, case: Case, untyped: Mapping[int, Failure]) -> Iterator[Candidate]:
    hits = [hit for match in _matches(rule, case) if not is_only_mentioned(hit := _hit(case, match, untyped))]
    traced = [hit for hit in hits if hit.has_traceback and not hit.is_source_code][:_MOST_VARIANTS]
    answers: dict[Hashable, Diagnosis | None] = {}
    diagnosis = None
    for hit in hits:
        # A title or a `print(e)` repeats an exception without its traceback: the full telling speaks for both.
        full = hit if hit.has_traceback else next((one for one in traced if _repeats(hit, one)), hit)
        if (key := _variant(full)) in answers:
            diagnosis = answers[key]
        elif len(answers) < _MOST_VARIANTS:
            diagnosis = answers[key] = _foreign(full, rule) if full.is_foreign else rule.detect(full)
        if diagnosis:
            demoted = hit.is_warning and diagnosis.standing in (Standing.ERROR, Standing.WEAK)
            yield Candidate(diagnosis, hit, Standing.WARNING if demoted else diagnosis.standing)


def _foreign(hit: Hit, rule: Rule) -> Diagnosis | None:
    """Another framework's failure is still one. Beside PyTorch, such lines are start-up chatter."""
    if (hit.error or hit.line.text.startswith("ERROR: ")) and (found := rule.detect(hit)) and found.of_any_framework:
        return found
    if hit.case.error_at(hit.match.first) or hit.is_warning or hit.case.about_torch or hit.case.is_job_log:
        return None
    diagnosis = Unrecognized.certain(hit.evidence().text[:LONGEST_HEADLINE]).ranked(Standing.SIGN)
    return diagnosis.noting("this comes from another framework, not from PyTorch")


def _matches(rule: Rule, case: Case) -> Iterator[Match]:
    taken: set[int] = set()
    for wording in rule.wordings:
        found = [match for match in case.squeezed.find(wording) if match.first not in taken]
        taken.update(index for match in found for index in range(match.first, match.last + 1))
        yield from found


def _repeats(hit: Hit, full: Hit) -> bool:
    if hit.match.values:
        return hit.match.values.items() <= full.match.values.items()
    return not hit.is_warning and squeeze(hit.line.text[hit.match.column :])[:_REPEATED_LENGTH] in squeeze(full.message)


def _variant(hit: Hit) -> Hashable:
    """Return what the hits that get one answer share. Ranks differ in their digits alone, but memory figures count."""
    message = hit.message[:_TELLING_LENGTH]
    message = message if "iB" in message else without_digits(message)
    return tuple(hit.match.values.items()), hit.frames[-_TELLING_FRAMES:], hit.is_warning, message


def _guesses(hit: Hit) -> list[Candidate]:
    """Return what the detectors of unknown errors make of one."""
    guesses = filter(None, (detect(hit) for detect in on_unknown.all()))
    fitting = (guess for guess in guesses if guess.of_any_framework or not hit.is_foreign)
    return _reconciled([Candidate(guess, hit, guess.standing) for guess in fitting])


def _unknown(case: Case, error: Failure) -> list[Candidate]:
    column = max(0, case.log.lines[error.at].text.find(error.type))
    hit = case.hit_at(error.at, column)
    headline = error.message.partition("\n")[0][:LONGEST_HEADLINE]
    # Where a paste ends at an `assert`, that line says as much as its exception would.
    if (error.type or error.frames[-1].code.startswith("assert ")) and (guessed := _guesses(hit)):
        return guessed
    if not error.type:
        diagnosis = Unrecognized.certain("a traceback ends before its exception", "include the lines that follow it")
        return [Candidate(diagnosis, hit, Standing.SIGN, known=False)]
    diagnosis = Unrecognized.certain(f"{error.type}: {headline}" if headline else error.type)
    if hit.is_foreign:
        diagnosis = diagnosis.noting("this was raised by another framework, not by PyTorch")
    else:
        diagnosis = diagnosis.noting("no known cause fits this error", who_raised(hit))
    return [Candidate(diagnosis, hit, Standing.WEAK, known=False)]
