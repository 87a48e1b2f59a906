"""A rule is a detector of failures, with the wordings of the messages that call for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torchtriage.detectors import Detectors, discover
from torchtriage.engine.case import Hit
from torchtriage.engine.wording import LinePattern, Wording, wordings_of
from torchtriage.model.diagnosis import Diagnosis

Detector = Callable[[Hit], Diagnosis | None]
_Detector = TypeVar("_Detector", bound=Detector)


@dataclass(frozen=True)
class Rule:
    wordings: tuple[Wording | LinePattern, ...]
    detect: Detector
    in_code: bool
    """Whether the wordings are of source code, rather than of a message."""
    in_long_logs: bool
    """Whether a long log is searched for the wordings. Everyday words would slow that search."""


_RULES: list[Rule] = []

on_unknown: Detectors[Detector] = Detectors()
"""Decorates a detector for the exceptions that no wording knows."""


def on(
    *wordings: str | LinePattern, in_code: bool = False, in_long_logs: bool = True
) -> Callable[[_Detector], _Detector]:
    """Call a detector where one of these matches. On each line the first counts, so put the fullest first."""

    def register(detect: _Detector) -> _Detector:
        expanded = (each for text in wordings for each in (wordings_of(text) if isinstance(text, str) else [text]))
        _RULES.append(Rule(tuple(expanded), detect, in_code, in_long_logs))
        return detect

    return register


def all_rules() -> list[Rule]:
    """Return every rule of the catalogue. Nothing depends on their order."""
    discover()
    return list(_RULES)
