"""A cause is a subclass of `Diagnosis`, and what a detector finds is an instance of it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ClassVar, TypeVar

from torchtriage.model.report import Confidence, Evidence, Finding, Fix, Location, Role

_Self = TypeVar("_Self", bound="Diagnosis")
Advice = str | Fix | None
CAUSES: dict[str, type["Diagnosis"]] = {}
"""Those that have been imported, by id."""


class Standing(IntEnum):
    """How a diagnosis ranks against the others in the same log. The lowest is the answer."""

    ROOT = 0
    """Breaks everything after it, as a kernel assertion does."""
    ERROR = 1
    WEAK = 2
    """A message with several meanings. An exception that no rule knows ranks here too."""
    FALLBACK = 3
    """The cause only when no process raised an error of its own: a timeout, or a signal."""
    WARNING = 4
    """A warning of a failure to come. It is the answer when it `explains` the error, or there is none."""
    SIGN = 5
    """Shows that something failed, but not what."""
    ECHO = 6
    NOTICE = 7
    """Never a failure."""


@dataclass(frozen=True)
class Diagnosis:
    """A subclass's docstring is its page in the catalogue: a summary, an explanation, and a line that starts "Fix:"."""

    id: ClassVar[str]
    outranks: ClassVar[tuple[type["Diagnosis"], ...]] = ()
    """The causes that give way to this one, where detectors find both in the same error."""
    reported_by_others: ClassVar[bool] = False
    """Whether the rank that fails first is, as a rule, not the one at fault. The message names that one."""
    of_any_framework: ClassVar[bool] = False
    """Whether it is also the answer where TensorFlow, ONNX Runtime or the like raised the error."""
    setting: ClassVar[str] = ""
    """For a cause whose fixes edit code: what to change instead, if the failing line is somebody else's."""

    message: str
    confidence: Confidence = "certain"
    fixes: tuple[Fix, ...] = ()
    notes: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    """Besides the line that matched."""
    locations: tuple[Location, ...] = ()
    """Besides the traceback's."""
    alternatives: tuple["Diagnosis", ...] = ()
    standing: Standing = Standing.ERROR
    explains: tuple[type["Diagnosis"], ...] = ()
    """Causes that are only echoes when this one is present."""
    explains_text: str | None = None
    """A pattern for unrecognized errors that this one accounts for."""
    ranks: tuple[int, ...] = ()
    """The ranks at fault, when they are not those that printed the message."""
    asynchronous: bool = False
    """The traceback shows where the error was noticed, not where it happened."""
    also_at_shutdown: bool = False
    """Processes that end normally can give each other this error too."""

    def __init_subclass__(cls, id: str) -> None:
        if CAUSES.setdefault(id, cls) is not cls:
            raise TypeError(f"two causes have the id {id}")
        cls.id = id

    @classmethod
    def certain(cls: type[_Self], message: str, *fixes: Advice) -> _Self:
        return cls(message).advising(*fixes)

    @classmethod
    def likely(cls: type[_Self], message: str, *fixes: Advice) -> _Self:
        return cls(message, "likely").advising(*fixes)

    @classmethod
    def possibly(cls: type[_Self], message: str, *fixes: Advice) -> _Self:
        return cls(message, "possible").advising(*fixes)

    @property
    def is_error(self) -> bool:
        """Whether it says that the code fails, rather than that it may."""
        return self.confidence != "possible" and self.standing != Standing.NOTICE

    def noting(self: _Self, *notes: str | None) -> _Self:
        return replace(self, notes=(*self.notes, *filter(None, notes)))

    def advising(self: _Self, *fixes: Advice) -> _Self:
        return replace(self, fixes=(*self.fixes, *(Fix(fix) if isinstance(fix, str) else fix for fix in fixes if fix)))

    def citing(self: _Self, *evidence: Evidence | None) -> _Self:
        return replace(self, evidence=(*self.evidence, *filter(None, evidence)))

    def at(self: _Self, *locations: Location | None) -> _Self:
        return replace(self, locations=(*self.locations, *filter(None, locations)))

    def or_else(self: _Self, *alternatives: "Diagnosis") -> _Self:
        return replace(self, alternatives=(*self.alternatives, *alternatives))

    def ranked(self: _Self, standing: Standing) -> _Self:
        return replace(self, standing=standing)

    def explaining(self: _Self, *causes: type["Diagnosis"], text: str | None = None) -> _Self:
        return replace(self, explains=(*self.explains, *causes), explains_text=text or self.explains_text)

    def blaming(self: _Self, ranks: Iterable[int]) -> _Self:
        return replace(self, ranks=tuple(sorted(set(ranks))))

    def hedged(self: _Self) -> _Self:
        return replace(self, confidence="likely")

    def finding(self, role: Role = "cause") -> Finding:
        confidence = "possible" if role == "alternative" else self.confidence
        return Finding(
            self.id, role, confidence, self.message, self.locations, self.evidence, self.fixes, self.notes, self.ranks
        )


class Unrecognized(Diagnosis, id="unrecognized"):
    """Something failed, and no known cause is established.

    No rule covers the error, or the input lacks the facts that would choose between explanations.
    The finding shows the last attempt's first real error, the innermost frame of your code, and who raised it.
    Fix: Follow the command that the finding gives, or supply missing facts with `--gpu`, `--torch` and the like.
    """

    @classmethod
    def undecided(cls, message: str, test: Advice, *alternatives: Diagnosis) -> "Unrecognized":
        """Return a known message whose cause the facts leave open. `test` tells the alternatives apart."""
        return cls.certain(message, test).or_else(*alternatives).ranked(Standing.WEAK)

    @classmethod
    def echo(cls, message: str, also_at_shutdown: bool = False) -> "Unrecognized":
        """Return an error that only follows from another."""
        return cls(message, standing=Standing.ECHO, also_at_shutdown=also_at_shutdown)
