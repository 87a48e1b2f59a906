"""Who called whom in a failure, and what is known of each package: from the environment, or else from the text."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from glob import escape, glob

from packaging.requirements import Requirement

from torchtriage.knowledge import ecosystem
from torchtriage.knowledge.ecosystem import History, Release
from torchtriage.knowledge.versions import AFTER_A_BOUND, numbers
from torchtriage.model.failure import Failure, Frame
from torchtriage.model.log import Log
from torchtriage.model.machine import Environment
from torchtriage.model.report import Fix
from torchtriage.packages import installers
from torchtriage.packages.choice import FIXED, Moves, Present, nearest_first
from torchtriage.packages.installed import Distribution, Installed, allows, parsed, text_of
from torchtriage.packages.uses import defines, names_imported, names_used, source_defining

_IS_A_BOUND = re.compile(AFTER_A_BOUND)
_NAME_AND_VERSION = re.compile(
    r"""(?<![\w.-]) ([A-Za-z][\w-]{1,40}?) (?:\.__version__)? [`'"*]{0,2}
        (?: \ ?==?\ ? | -(?=\d) | \ {1,40} | (?:\ version)?(?::|\ is)?\ {1,4} ) [`'"v]{0,2}
        (\d{1,4}\.\d{1,3}(?:\.\d{1,3})?)(?!\d)""",
    re.VERBOSE,
)
_USUAL_ALIASES = {
    "nn": "torch", "F": "torch", "optim": "torch", "gr": "gradio", "pd": "pandas", "A": "albumentations",
    "nx": "networkx", "sns": "seaborn", "st": "streamlit", "sv": "supervision",
}  # fmt: skip
_IN_A_CLONE = r"(?i)(?:^|/)(\w{4,40})[\w.-]{0,40}/(?:src/)?(\1)/"
_LIKE_A_TYPO = 0.8  # difflib's ratio for one wrong letter in five
_MOST_FILES = 8  # of the program, from the failing line outwards


@dataclass(frozen=True)
class Package:
    name: str
    module: str
    """Its top-level import name."""
    version: str | None = None
    is_known: bool = False
    """Whether `name` is its distribution's. Otherwise it is only an import name, which may be a stranger's there."""
    distribution: Distribution | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name

    @property
    def history(self) -> History | None:
        return ecosystem.history(self.name) if self.is_known else None

    @property
    def release(self) -> Release | None:
        return self.history.release_of(self.version) if self.history and self.version else None


def module_of(frame: Frame) -> str | None:
    """Return the dotted name of an installed file."""
    inside = re.search(r"-packages/(?:[^/]+\.egg/)?([\w/]+)", frame.path)
    return inside[1].replace("/", ".") if inside else frame.package


class Parties:
    """The packages around one failure. `stated` is the text in which versions may be named."""

    def __init__(self, environment: Environment | None, log: Log, failure: Failure, stated: str = "") -> None:
        self.environment, self.failure, self._stated, self._stack = environment, failure, stated, log.facts.stack
        self.installed = Installed(environment) if environment else None
        self._paths = [frame.path for error in (failure, *log.errors[:_MOST_FILES]) for frame in error.frames[::-1]]
        self._paths += re.findall(r"\((\S[^()]{0,400}-packages/)", re.sub(r"\\+", "/", failure.message))
        in_a_cell = any(re.match(r"<ipython|Cell In|Input In|.*/ipykernel_", path) for path in self._paths)
        self.in_notebook = log.origin.notebook or in_a_cell
        stack = self.environment.stack if self.environment else self._stack
        self.python, self.windows = stack.python, stack.os == "windows"
        self.has_screen = sys.platform != "linux" or "DISPLAY" in os.environ

    def package(self, module: str) -> Package:
        """Return the package that provides a module."""
        top = module.partition(".")[0]
        if owner := self.installed and self.installed.owner(module):
            is_known = owner.from_index or owner.name in ecosystem.distributions_of(module)
            return Package(owner.name, top, owner.version, is_known, owner)
        if not (names := ecosystem.distributions_of(module)):
            return Package(top, top, self._versions.get(top.lower().replace("_", "-")))
        name = next((one for one in names if one in self._versions), names[0])
        return Package(name, top, self.python if name == "python" else self._versions.get(name), True)

    def named(self, name: str) -> Package:
        """Return the package for a distribution's name."""
        found = self.installed.distributions.get(name) if self.installed else None
        module = min(found.modules, key=len) if found else name.replace("-", "_")
        return Package(name, module, self._versions.get(name), True, found)

    def owner(self, frame: Frame | None) -> Package | None:
        """Return the package that a frame is in, or None for the program's own code."""
        module = frame and frame.package != "python" and (module_of(frame) or self._cloned(frame))
        return self.package(module) if module else None

    def _cloned(self, frame: Frame) -> str | None:
        """Return the library of whose clone a frame in a log is part, as in "mmdetection/mmdet/apis/train.py"."""
        inside = None if self.environment else re.search(_IN_A_CLONE, frame.path)
        return inside[2] if inside and (ecosystem.distributions_of(inside[2]) or ecosystem.special(inside[2])) else None

    def definitions(self, tail: str, frame: Frame | None) -> Iterator[tuple[Package, str]]:
        """Yield the full names that the history has for "Trainer" or "Trainer.train", the likeliest first."""
        first, dot, rest = tail.partition(".")
        used = sorted(name for name in self._uses_at(frame) if name.endswith(f".{first}"))
        for name in used:
            if known := (package := self.package(name)).history:
                # A module such as PIL.ImageDraw holds the class of its name.
                yield package, f"{name}.{tail}" if known.is_module(name) else name + dot + rest
        if used or self.is_own(tail):
            return
        names = [one.name for one in self.related(frame)]
        if not self.installed:
            names += sorted(
                ecosystem.surveyed(), key=lambda name: (name not in self._stated.replace("_", "-"), -len(name))
            )
        for package in map(self.named, dict.fromkeys(name for name in names if name != "python")):
            yield from ((package, name) for name in (package.history.named(tail) if package.history else ()))

    def related(self, frame: Frame | None) -> list[Package]:
        """Return the packages in the traceback, and those that the frame's file imports."""
        modules = [module_of(one) for one in reversed(self.failure.frames) if one.package != "python"]
        modules += sorted({".".join(name.split(".")[:2]) for name in self._uses_at(frame)})
        packages = (self.package(module) for module in dict.fromkeys(modules) if module)
        return list({one.name: one for one in packages if one.distribution or not self.installed}.values())

    def provider(self, tail: str, frame: Frame | None) -> Package | None:
        """Return the package that defines a function or a class, as far as imports and files show it."""
        first = tail.partition(".")[0]
        called = re.search(rf"\b(\w+)(?:\.\w+)*\.{first}\(", frame.code) if frame and not self.installed else None
        if used := min(
            (name for name in self._uses_at(frame) if name.endswith(f".{first}")), default=called and called[1]
        ):
            package = self.package(_USUAL_ALIASES.get(used, used))
            return package if package.distribution or (package.is_known and package.name != "python") else None
        inside = [one for one in self.related(frame) if one.distribution and one.name not in FIXED]
        defining = [one for one in inside if one.distribution and source_defining(one.distribution, first)]
        return defining[0] if len(defining) == 1 else None

    def _uses_at(self, frame: Frame | None) -> set[str]:
        return self.own_uses | (
            names_used(text_of(frame.file)) if frame and frame.package and self.environment else set()
        )

    @cached_property
    def _versions(self) -> dict[str, str]:
        if self.installed:
            return {name: one.version for name, one in self.installed.distributions.items()}
        stated: dict[str, set[str]] = {}
        for said in _NAME_AND_VERSION.finditer(self._stated):
            if not _IS_A_BOUND.match(self._stated, said.end()):
                stated.setdefault(said[1].lower().replace("_", "-"), set()).add(said[2])
        agreed = {name: min(versions) for name, versions in stated.items() if len(versions) == 1}
        torch = {"torch": self._stack.torch} if self._stack.torch else {}
        return {name: version for name, version in agreed.items() if name not in FIXED} | torch

    @cached_property
    def present(self) -> Present:
        requires = {}
        if self.installed:
            requires = {name: self.installed.requirements(one) for name, one in self.installed.distributions.items()}
        return Present(self.python, self.windows, self._versions, requires)

    # The program's own files, which are read only where the environment shows that they are here.

    @cached_property
    def own_files(self) -> list[str]:
        """The innermost first."""
        files = dict.fromkeys(frame.file for frame in reversed(self.failure.frames) if frame.package is None)
        return [file for file in files if self.environment and os.path.isfile(file)][:_MOST_FILES]

    @cached_property
    def own_folders(self) -> list[str]:
        """The script's folder, which comes first on Python's path, and then the working one."""
        folders = [*map(os.path.dirname, self.own_files[-1:]), os.curdir] if self.environment else []
        return list(dict.fromkeys(map(os.path.abspath, folders)))

    @cached_property
    def own_uses(self) -> set[str]:
        return {name for file in self.own_files for name in names_used(text_of(file))}

    @cached_property
    def project_requires(self) -> dict[str, Requirement]:
        files = (file for folder in self.own_folders for file in glob(f"{escape(folder)}/requirements.txt"))
        lines = (line.partition(" #")[0].strip() for file in files for line in text_of(file).splitlines())
        return {one.name: one for one in parsed(lines) if not one.url}

    def is_own(self, tail: str) -> bool:
        """Return whether the program defines this class or function."""
        return any(defines(text_of(file), tail.partition(".")[0]) for file in self.own_files)

    def bases(self, cls: str) -> list[str]:
        """Return the last parts of the names of the classes that one of the program's own derives from."""
        found = (re.search(rf"\bclass {re.escape(cls)}\(([\w., ]+)\)", text_of(file)) for file in self.own_files)
        return next((re.findall(r"(\w+) *(?:,|$)", one[1]) for one in found if one), [])

    def near_keyword(self, package: Package, tail: str, name: str) -> str | None:
        """Return a word in the definition's file that a keyword may be a slip for."""
        text = package.distribution and source_defining(package.distribution, tail.partition(".")[0])
        return near(name, re.findall(r"[A-Za-z_]\w+", text or ""))

    def near_name(self, module: str, name: str) -> str | None:
        """Return what an installed module has that the name may be a slip for."""
        file = self.installed and self.installed.find(module)
        if not file:
            return None
        beside = os.listdir(os.path.dirname(file)) if file.endswith("__init__.py") else []
        return near(name, re.findall(r"[A-Za-z_]\w+", " ".join([text_of(file), *beside])))

    # The choice of releases.

    def lacks(self, callee: Package, good: Sequence[Release], among: Sequence[Release]) -> bool:
        """Return whether the installed release may be one of those `among` that are not `good`."""
        if not callee.distribution:
            return any(one not in good for one in among)
        # The last patch stands for its series, but an earlier one may be from before the change.
        return callee.release not in good or (
            callee.release == good[0] != among[0] and callee.version != good[0].version
        )

    def moves(self, callee: Package, releases: Sequence[Release], caller: Package | None) -> Moves | None:
        """Return the smallest change to one of these releases, given oldest first, that keeps what else is in use."""
        known = callee.history
        if known is None or not releases:
            return None
        # Without a version: if the newest release will do, the installed one is too old.
        start = callee.version or ("0" if releases[-1] == known.releases[-1] else "9999")
        ordered = nearest_first(releases, start)
        if caller and caller.release and numbers(ordered[0].version) > numbers(start):
            # The first release to have one name is seldom enough. The caller was tested with that of its own day.
            ordered = [*(one for one in releases[::-1] if one.date <= caller.release.date), *ordered]
        return self._choose(callee, ordered, caller)

    def moves_to_add(self, package: Package, caller: Package | None) -> Moves | None:
        """Return the newest release of an absent package that fits what is installed."""
        if not (package.history and self.installed):
            return None
        newest_first = [one for one in package.history.releases[::-1] if not self._outdates(one)]
        if caller and caller.release:
            newest_first.sort(key=lambda one: one.date > caller.release.date)  # type: ignore[union-attr]
        return self._choose(package, newest_first, caller)

    def _outdates(self, release: Release) -> bool:
        """Return whether a release needs more than is installed. One that names no version means those of its day."""
        for one in self.present.needs(release):
            if one.name in self._versions and not allows(one, self._versions[one.name]):
                return True
            host = self.named(one.name).release if one.name == "transformers" and not one.specifier else None
            if host and (release.date - host.date).days > 30:
                return True
        return False

    def _choose(self, package: Package, ordered: Sequence[Release], caller: Package | None) -> Moves | None:
        uses = set(self.own_uses)
        if caller and caller.distribution:
            uses |= names_imported(caller.distribution, package.module)
        known, own = package.history, sorted(name for name in uses if name.startswith(f"{package.module}."))
        lacking = Counter(release for name in own if known for release in known.lacking(name))
        fullest_first = sorted(ordered, key=lacking.__getitem__)
        return self.present.choose(package.name, fullest_first)

    def combined(self, requirement: Requirement) -> str:
        """Return a requirement with the bounds that the installed packages add, as far as they do not oppose it."""
        specifier = requirement.specifier
        for _, other in self.installed.demands_on(requirement.name) if self.installed else ():
            both = specifier & other.specifier
            if any(both.contains(version, True) for version in _around(str(both))):
                specifier = both
        extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
        return f"{requirement.name}{extras}{_tightest(str(specifier))}"

    # The commands.

    def install(self, text: str, *words: str, keep: bool = True) -> Fix:
        """Return a fix with its command. With `keep`, that pins what the installer must not replace on the way."""
        names = {one.name for one in parsed(words)}
        pins = [f"torch=={self._versions['torch']}"] if keep and self.installed and "torch" in self._versions else []
        if keep and self.installed and self._versions.get("numpy", "").startswith("1."):
            pins.append("numpy<2")  # what was built for NumPy 1 seldom says so
        pins = [pin for pin in pins if re.split("[=<]", pin)[0] not in names]
        command = " ".join(
            [self._pip.replace(" {}", " install"), *(installers.quoted(word, self.windows) for word in (*words, *pins))]
        )
        return Fix(text + ", then restart the kernel" * self.in_notebook, command)

    def uninstall(self, *names: str) -> str:
        agreed = ["-y"] * (not self._pip.startswith("uv "))
        return " ".join(
            [
                self._pip.replace(" {}", " uninstall"),
                *agreed,
                *(installers.quoted(name, self.windows) for name in names),
            ]
        )

    @cached_property
    def _pip(self) -> str:
        if self.in_notebook:
            return "%pip {}"
        return installers.pip_of(self.environment) if self.environment else installers.pip_in(self._paths)

    @cached_property
    def interpreter(self) -> str | None:
        """As a shell needs it."""
        if self.environment:
            return installers.quoted(self.environment.interpreter, self.windows)
        return next(filter(None, map(installers.python_of, self._paths)), None)


def near(name: str, names: Sequence[str]) -> str | None:
    """Return the one that a name may be a slip for, unless it is among them."""
    by_letters = {one.lower(): one for one in names}
    close = [] if name in names else get_close_matches(name.lower(), by_letters, 1, _LIKE_A_TYPO)
    return by_letters[close[0]] if close else None


def _around(specifier: str) -> Iterator[str]:
    """Yield versions of which one satisfies a specifier if any does."""
    yield "0"
    for bound in re.findall(r"\d+(?:\.\d+)*", specifier):
        yield from (bound, f"{bound}.0.1")


def _tightest(specifier: str) -> str:
    clauses = specifier.split(",")
    lower = sorted((one for one in clauses if one.startswith(">")), key=lambda one: numbers(one.lstrip(">=")))
    upper = sorted((one for one in clauses if one.startswith("<")), key=lambda one: numbers(one.lstrip("<=")))
    return ",".join([*lower[-1:], *upper[:1], *(one for one in clauses if not one.startswith(("<", ">")))])
