"""Which releases of the packages around torch have a module, name or keyword, and which distribution has a module.

A name is "a.b", "a.b.C.member", or "a.f(keyword)". That of a constructor is "a.C(keyword)" or "a.C.__init__(keyword)".

Unlike torch's tables, these list every name, so they can tell that one never existed. A word in them is one of:

    x/  a module          x(a,b!,c=d)  a function that takes a, requires b, and takes c as an old name of d
    x:  a class           x(^)  x(**)  it also takes what its base class's x takes; it may take any keyword
    x   something else    x=a.y        another name for a.y, and "x=a." for a.x
    x?  perhaps there     *a.B,a.C  *  the owner's base classes; the owner may have any other member

A set of releases is an integer here, with a bit for each.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from packaging.utils import canonicalize_name

from torchtriage.knowledge.api_tables import FOLDER, Table
from torchtriage.knowledge.tables import load, parse
from torchtriage.knowledge.versions import numbers

if TYPE_CHECKING:
    from packaging.requirements import Requirement
    from packaging.specifiers import SpecifierSet

_NAME = r"(?a)(\w{1,200}(?:\.\w{1,200}){0,20})(?:\((\w{1,200})\))?"
_SIMILAR = 0.8  # difflib's ratio for a typo: one wrong letter in five
_MOST_HOMES = 50  # a name that is defined more often than this is no clue to its owner, and is slow to look up
_SAMPLE = 8  # of a module's members, each of which takes a search of the whole table


def distributions_of(module: str) -> tuple[str, ...]:
    """Return the distributions that are known to provide a module, the usual one first. Nothing is guessed.

    The standard library is "python", which is not for pip. Ask `special` before proposing to install any.
    """
    known, indexed = load("distributions.toml"), load("api_dates/modules.toml")
    parts = module.split(".", 2)
    for name in (".".join(parts[:2]), parts[0]):
        found = known["modules"].get(name, "").split()
        found += [each for each, names in indexed.items() if name in names.split()]
        found += [each for each in known["alike"].split() if each.replace("-", "_") == name]
        if found:
            return tuple(dict.fromkeys(found))
    return ()


def is_published(distribution: str) -> bool:
    """Return whether a name is known to be on the index."""
    name, known = canonicalize_name(distribution), load("distributions.toml")
    return name in surveyed() or any(name in names.split() for names in (known["alike"], *known["modules"].values()))


class Special(NamedTuple):
    """How to get a module that `pip install` of its name does not give. distributions.toml explains the fields."""

    note: str
    install: str | None = None
    is_built: bool = False
    only_on: str | None = None


def special(module: str, system: str | None = None) -> Special | None:
    """Return what is special about installing a module on a system such as "windows", if anything."""
    row = load("distributions.toml")["special"].get(module.partition(".")[0])
    return Special(**row) if row and row.get("only_on", system) == system else None


def surveyed() -> tuple[str, ...]:
    """Return the distributions that have a history."""
    return tuple(load("api_dates/modules.toml"))


def history(distribution: str) -> "History | None":
    """Return the history of a distribution, however its name is spelled. Only its own table is loaded."""
    name = canonicalize_name(distribution)
    return _history(name) if name in surveyed() else None


@cache
def _history(distribution: str) -> "History":
    return History(os.path.join(FOLDER, f"{distribution}.toml.zst"))


class Release(NamedTuple):
    """The last release of a series, which stands for all of it."""

    series: str
    """Such as "4.49"."""
    version: str
    date: date
    python: str = ""
    required: str = ""
    optional: str = ""

    @property
    def requires(self) -> "tuple[Requirement, ...]":
        """What pip installs with it. Some have markers."""
        return _requirements(self.required)

    @property
    def supports(self) -> "tuple[Requirement, ...]":
        """The bounds that its extras set on torch and on surveyed packages, such as mmdet's on mmcv."""
        return _requirements(self.optional)

    @property
    def requires_python(self) -> "SpecifierSet":
        """For a compiled release, this is narrowed to the Pythons that have a wheel."""
        from packaging.specifiers import SpecifierSet

        return SpecifierSet(self.python)


def _requirements(lines: str) -> "tuple[Requirement, ...]":
    from packaging.requirements import Requirement

    return tuple(map(Requirement, lines.splitlines()))


class _Meaning(NamedTuple):
    """What a name stands for in some releases."""

    releases: int
    mark: str
    path: str
    """Where that is defined. It may be in another package."""


class History:
    def __init__(self, path: str) -> None:
        self._table = Table(path)
        head = parse(self._table.head)
        rows, self._dynamic = head["releases"], head.get("dynamic")
        self.releases = tuple(Release(series, **row) for series, row in rows.items())
        """Oldest first."""
        self._bits = {series: 1 << index for index, series in enumerate(rows)}
        self._every = (1 << len(rows)) - 1
        self._sections: dict[str, dict[str, list[tuple[int, str]]]] = {}

    def release_of(self, version: str) -> Release | None:
        """Return the release that stands for a version, or None if its series was not surveyed."""
        own = (*numbers(version), 0, 0)
        return next((each for each in self.releases if own[: each.series.count(".") + 1] == numbers(each.series)), None)

    def having(self, name: str) -> tuple[Release, ...] | None:
        """Return the releases that are known to have a name: () if none ever had it, and None if that is unknown.

        Of the releases that are left out, only those in `lacking` are known not to have it.
        """
        meanings = self._find(name)
        return self._listed(_known(meanings)) or (None if meanings else ())

    def lacking(self, name: str) -> tuple[Release, ...]:
        """Return the releases that are known not to have a name."""
        return self._listed(~_union(each.releases for each in self._find(name)))

    def demanding(self, name: str) -> tuple[Release, ...]:
        """Return the releases in which an argument such as "a.C(task)" is required."""
        return self._listed(_union(each.releases for each in self._find(name) if each.mark == "!"))

    def is_module(self, name: str) -> bool:
        """Return whether a name is a module in some release."""
        return any(each.mark == "/" for each in self._find(name))

    def elsewhere(self, name: str) -> tuple[str, ...]:
        """Return the names in other packages that a name is re-exported or may be inherited from, the latest first.

        For "trl.SFTConfig(evaluation_strategy)" that is "transformers.TrainingArguments(evaluation_strategy)".
        """
        paths = (each.path for each in sorted(self._find(name), reverse=True) if not self._is_own(each.path))
        return tuple(dict.fromkeys(path.replace(".__init__(", "(") for path in paths if path[0] != "?"))

    def named(self, tail: str) -> tuple[str, ...]:
        """Return the full names of "SFTTrainer", "Trainer.train" or "train", the shortest first.

        They are where its first part is defined, and the packages above that offer it. A very common name has none.
        """
        if not re.fullmatch(_NAME, tail):
            return ()
        first = re.split(r"[.(]", tail)[0]
        names = {name for home in self._homes(first) for name in self._spellings(home)}
        return tuple(name + tail[len(first) :] for name in sorted(names, key=_by_brevity))

    def moved_to(self, name: str) -> str | None:
        """Return what took the place of a name that the newest release lacks, if the history shows it."""
        meanings = [each for each in self._find(name) if each.mark != "?"]
        had, newest = _known(meanings), 1 << len(self.releases) - 1
        if not had or had & newest:
            return None
        old, removal = max(meanings), 1 << had.bit_length()
        if name.endswith(")"):
            return f"{name.partition('(')[0]}({old.mark[1:]})" if old.mark.startswith("=") else None
        if not self._is_own(old.path):
            return old.path
        if _known(self._find(old.path)) & newest:
            return self._public(old.path, newest)
        # Of several things with one name, the successor is the one that appeared while this one was leaving.
        owner, _, last = name.rpartition(".")
        came, homes = _first(_known(self._find(old.path))), self._homes(last)
        new = [home for home in homes if home.releases & newest and came < _first(home.releases) <= removal]
        new = [each for each in new if (each.mark == "/") == (old.mark == "/") and self._is_global(each.path)]
        if len(new) == 1 and self.is_module(owner):
            return self._public(new[0].path, newest)
        if old.mark == "/":
            return self._home_of_members(old, newest)
        return self._split_off(name, removal) if self.is_module(owner) else None

    def nearest(self, name: str) -> str | None:
        """Return the name that a misspelt one most likely means. Its first part that no release has is replaced."""
        from difflib import SequenceMatcher

        if not re.fullmatch(_NAME, name) or self.having(name):
            return None
        owner = name.rpartition("(" if name.endswith(")") else ".")[0]
        if not self.having(owner):
            nearer = self.nearest(owner)
            return nearer and nearer + name[len(owner) :]
        matcher, scores = SequenceMatcher(b=name[len(owner) + 1 :].rstrip(")").lower()), {}
        for each in self.inside(owner):
            matcher.set_seq1(each[len(owner) + 1 :].rstrip(")").lower())
            is_close = each[len(owner)] == name[len(owner)] and matcher.real_quick_ratio() >= _SIMILAR
            if is_close and matcher.quick_ratio() >= _SIMILAR and matcher.ratio() >= _SIMILAR:
                scores[each] = matcher.ratio(), _known(self._find(each))
        return max(sorted(each for each in scores if scores[each][1]), key=scores.__getitem__, default=None)

    def inside(self, name: str) -> set[str]:
        """Return the members and keywords that the table lists for a name or its base classes, in any release."""
        found: set[str] = set()
        for _, mark, path in self._ancestry(self._find(name)):
            if mark in ("/", ":"):
                found.update(f"{name}.{member}" for member in self._section(path) if member != "*")
            if mark in ("(", ":"):
                function = _Meaning(self._every, "(", path + ".__init__" * (mark == ":"))
                keywords = (re.split(r"\W", word)[0] for _, word in self._parameters(function))
                found.update(f"{name}({keyword})" for keyword in keywords if keyword)
        return found

    def _listed(self, releases: int) -> tuple[Release, ...]:
        return tuple(each for each in self.releases if self._bits[each.series] & releases)

    def _is_own(self, path: str) -> bool:
        return path.partition(".")[0] in self._section("")

    def _is_global(self, path: str) -> bool:
        return self.is_module(path.rpartition(".")[0])

    def _section(self, owner: str) -> dict[str, list[tuple[int, str]]]:
        """Return the releases and the marks of each member that an owner lists itself."""
        if owner not in self._sections:
            section = self._sections[owner] = {}
            split = re.compile(r"(\*|\w+)(\S*)").findall
            for added, removed, words in self._table.rows(owner):
                releases = self._bits.get(removed, self._every + 1) - self._bits.get(added, 1)
                for name, mark in split(" ".join(words)):
                    section.setdefault(name, []).append((releases, mark))
        return self._sections[owner]

    def _find(self, name: str) -> list[_Meaning]:
        """Return a name's meanings. Those marked "?" may not exist, and a release that has none lacks the name."""
        parts = re.fullmatch(_NAME, name)
        if not parts or not self._is_own(parts[1]):
            return [_Meaning(self._every, "?", "?")]
        found = [_Meaning(self._every, "/", "")]
        for step in parts[1].split("."):
            found = _merged(member for owner in found for member in self._member(owner, step))
        return _merged(each for function in found for each in self._keyword(function, parts[2])) if parts[2] else found

    def _member(self, owner: _Meaning, name: str) -> list[_Meaning]:
        path = f"{owner.path}.{name}".lstrip(".")
        if owner.mark not in ("/", ":"):
            return [_Meaning(owner.releases, "?", path)]
        found = []
        for releases, mark in self._section(owner.path).get(name, ()):
            if releases := releases & owner.releases:
                target = mark[1:] + name * mark.endswith(".")
                found += self._defined(target, releases) if mark[:1] == "=" else [_Meaning(releases, mark[:1], path)]
        rest = owner.releases & ~_known(found)
        is_unsurveyed = name.startswith("__") and name != "__init__"
        if is_unsurveyed or (self._dynamic and re.search(self._dynamic, path)):
            found.append(_Meaning(rest, "?", path))
        return found + self._inherited(owner.path, name, rest)

    def _defined(self, path: str, releases: int) -> list[_Meaning]:
        """Return the meanings of a name that these releases have, and that is no alias."""
        owner, _, name = path.rpartition(".")
        rows = self._section(owner).get(name, ()) if self._is_own(path) else ()
        found = _merged(_Meaning(each & releases, mark[:1], path) for each, mark in rows if mark[:1] != "=")
        return _merged([*found, _Meaning(releases & ~_known(found), "", path)])

    def _inherited(self, owner: str, name: str, wanted: int, from_all: bool = False) -> list[_Meaning]:
        """Return a member as the first base class that has it defines it, or as all of them do."""
        found = []
        for releases, bases in self._section(owner).get("*", ()):
            releases &= wanted
            for base in bases.split(",") if bases else ():
                found += [each for meaning in self._defined(base, releases) for each in self._member(meaning, name)]
                releases &= ~(0 if from_all else _known(found))
            if releases and not bases and name != "__init__":
                found.append(_Meaning(releases, "?", f"{owner}.{name}"))
        return _merged(found)

    def _keyword(self, function: _Meaning, keyword: str) -> list[_Meaning]:
        """Return a keyword's meanings, whose mark is "!" where it is required, and "=new" where it is an old name."""
        path = f"{function.path}({keyword})"
        if function.mark == ":":
            return [each for init in self._member(function, "__init__") for each in self._keyword(init, keyword)]
        if function.mark != "(":  # a module that shares a function's name takes nothing
            return [_Meaning(function.releases, "?", path)] * (function.mark != "/")
        owner, _, name = function.path.rpartition(".")
        found, upward = [], 0
        for releases, word in self._parameters(function):
            if word == "^":
                upward |= releases
            elif word == "**" or word.rstrip("!").partition("=")[0] == keyword:
                found.append(_Meaning(releases, "?" if word == "**" else word[len(keyword) :], path))
        for above in self._inherited(owner, name, upward & ~_known(found), from_all=True):
            found += [each._replace(mark=each.mark.strip("!")) for each in self._keyword(above, keyword)]
        return found

    def _parameters(self, function: _Meaning) -> Iterator[tuple[int, str]]:
        owner, _, name = function.path.rpartition(".")
        for releases, mark in self._section(owner).get(name, ()):
            if mark.startswith("(") and releases & function.releases:
                yield from ((releases & function.releases, word) for word in mark[1:-1].split(","))

    def _ancestry(self, meanings: list[_Meaning]) -> Iterator[_Meaning]:
        for meaning in meanings:
            yield meaning
            for releases, bases in self._section(meaning.path).get("*", ()) if meaning.mark == ":" else ():
                for base in filter(None, bases.split(",")):
                    yield from self._ancestry(self._defined(base, releases & meaning.releases))

    def _homes(self, name: str) -> list[_Meaning]:
        """Return where a name is defined, and not just imported."""
        owners: set[str] = set()
        for owner in self._table.owners_with(name, " '\n", " '\n/:("):
            owners.add(owner)
            if len(owners) > _MOST_HOMES:
                return []
        paths = (f"{owner}.{name}".lstrip(".") for owner in sorted(owners))
        return _merged(each for path in paths for each in self._find(path) if each.path == path and each.mark != "?")

    def _spellings(self, home: _Meaning) -> Iterator[str]:
        """Yield a definition's name, and those under which the packages above it offer it."""
        *owners, name = home.path.split(".")
        for path in (".".join([*owners[:depth], name]) for depth in range(1, len(owners))):
            if any(each.path == home.path and each.releases & home.releases for each in self._find(path)):
                yield path
        yield home.path

    def _public(self, path: str, release: int) -> str:
        return min(self._spellings(_Meaning(release, "", path)), key=_by_brevity)

    def _home_of_members(self, module: _Meaning, release: int) -> str | None:
        """Return the module that has taken over most of what a module defined."""
        last = 1 << module.releases.bit_length() - 1
        rows = self._section(module.path).items()
        members = [name for name, marks in rows if any(each & last and mark[:1] in (":", "(") for each, mark in marks)]
        members = [name for name in members if name[0] != "_"][:_SAMPLE]
        moved = filter(None, (self.moved_to(f"{module.path}.{name}") for name in members))
        ranked = Counter(name.rpartition(".")[0] for name in moved).most_common(1)
        return ranked[0][0] if ranked and ranked[0][1] * 2 > len(members) else None

    def _split_off(self, name: str, removal: int) -> str | None:
        """Return a name's place in a package that the release which dropped it was the first to require."""
        before, after = self._listed(removal | removal >> 1)
        for requirement in sorted({each.name for each in after.requires} - {each.name for each in before.requires}):
            other = history(requirement)
            if other and other.releases[0].date > self.releases[0].date:
                for each in other.named(name.rpartition(".")[2]):
                    if other._is_global(each) and other.releases[-1] in (other.having(each) or ()):
                        return each
        return None


def _union(sets: Iterable[int]) -> int:
    result = 0
    for releases in sets:
        result |= releases
    return result


def _known(meanings: Iterable[_Meaning]) -> int:
    return _union(each.releases for each in meanings if each.mark != "?")


def _first(releases: int) -> int:
    return releases & -releases


def _merged(meanings: Iterable[_Meaning]) -> list[_Meaning]:
    """Return one meaning for each mark and path, and none without a release."""
    merged: dict[tuple[str, str], int] = {}
    for releases, mark, path in meanings:
        merged[mark, path] = merged.get((mark, path), 0) | releases
    return [_Meaning(releases, mark, path) for (mark, path), releases in merged.items() if releases]


def _by_brevity(name: str) -> tuple[bool, int, str]:
    return "._" in name, name.count("."), name
