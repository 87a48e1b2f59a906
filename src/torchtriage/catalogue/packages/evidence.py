"""What this family's detectors are given: an error's words, its frames, and the packages around it."""

from __future__ import annotations

import re
from functools import cached_property
from typing import TYPE_CHECKING

from torchtriage.engine.case import Hit
from torchtriage.model.failure import Failure, Frame

if TYPE_CHECKING:
    from torchtriage.packages.parties import Package, Parties

TORCH = ("torch", "torchvision", "torchaudio")
_LONGEST = 2000  # characters of a message; a guard's advice ends well before
_PASSES_ON = r"\*\*\w|\*args|import_module\(|__import__\(|getattr\(|^raise "


def _plain(text: str) -> str:
    return " ".join(re.sub(r"['\"`‘’“”*]", "", text).split())


class Error:
    """An exception, or a printed message, that may be about a package."""

    def __init__(self, hit: Hit) -> None:
        self.hit, self.frames = hit, hit.frames
        self.type = hit.error.name if hit.error else ""
        self.message = (hit.error.message if hit.error else hit.line.text)[:_LONGEST]
        self.words = _plain(self.message)
        """The message on one line, without the quotation marks that differ between Pythons and pastes."""

    def says(self, pattern: str) -> re.Match[str] | None:
        """Search the message; and its first line alone, since whatever was printed next may follow it."""
        return next(filter(None, (re.search(pattern, text, re.ASCII) for text in self._searched)), None)

    @cached_property
    def _searched(self) -> list[str]:
        return list(dict.fromkeys((self.words, _plain(self.message.partition("\n")[0]))))

    @cached_property
    def parties(self) -> Parties:
        from torchtriage.packages.parties import Parties

        case, failure = self.hit.case, Failure(self.type, self.message, self.frames)
        stated = "\n".join([case.authors_text, *(frame.path for frame in self.frames)])
        return Parties(case.log.environment_of(failure), case.log, failure, stated)

    @property
    def raiser(self) -> Package | None:
        """The package whose code raised the error, or None if the program's did or no frame tells."""
        return self.parties.owner(self.frames[-1]) if self.frames else None

    def frame_using(self, name: str) -> Frame | None:
        """Return the innermost frame that asks for a name itself, rather than passing the request on."""
        for frame in reversed(self.frames):
            if frame.package == "python" or frame.function in ("__getattr__", "__getattribute__", "_get_module"):
                continue
            names_it = name and re.search(rf"\b{re.escape(name)}\b", frame.code) and not frame.code.startswith("raise")
            if names_it or frame.package is None or not re.search(_PASSES_ON, frame.code):
                return frame
        return None

    def caller_of(self, callee: Package) -> Package | None:
        """Return the package that called into another, or None if the program did."""
        frames = (one for one in reversed(self.frames) if one.package not in ("python", "torch", callee.module))
        return self.parties.owner(next(frames, None))
