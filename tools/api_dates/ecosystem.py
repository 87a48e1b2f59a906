"""Surveys every release of packages around torch, and writes the tables that `knowledge.ecosystem` reads."""

import argparse
import gc
import json
import os
import re
import sqlite3
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from datetime import date, datetime
from itertools import groupby
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from tools.api_dates import archives, linking, table
from tools.api_dates.environments import SurveyError, run
from tools.api_dates.history import Span
from tools.api_dates.packages import ECOSYSTEM, NEWEST_PYTHON, PACKAGES, Distribution
from torchtriage.knowledge.api_tables import FOLDER
from torchtriage.knowledge.ecosystem import Release
from torchtriage.knowledge.tables import parse

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Words = Mapping[str, Iterable[str]]
"""Those of each module and class in one release."""

_INVENTORY = Path(__file__).with_name("inventory.py")
_HEAD = "# `make ecosystem` writes this file.\n"
# The window holds the whole of the largest table, whose models are copies of each other.
_PACKING: dict[int, int] = {zstd.CompressionParameter.compression_level: 19, zstd.CompressionParameter.window_log: 25}


def surveys(distribution: Distribution, cache: Path) -> Iterator[tuple[Release, Words]]:
    """Yield each release with its names, oldest first."""
    if distribution.name == "python":
        for minor in range(int(distribution.since.partition(".")[2]), NEWEST_PYTHON + 1):
            python = _interpreter(minor, cache)
            version, _, built = run(
                [python, "-c", "import platform as p; print(p.python_version(), p.python_build()[1])"]
            ).partition(" ")
            day = datetime.strptime(" ".join(built.split()[:3]), "%b %d %Y").date()
            yield Release(f"3.{minor}", version, day, f"==3.{minor}.*"), _inventory(python, cache, [])
        return
    for archive in list(archives.fetch(distribution, cache / "archives")):
        yield survey(distribution, archive, cache)


def survey(distribution: Distribution, archive: archives.Archive, cache: Path) -> tuple[Release, Words]:
    files = archives.contents(archive.path)
    release = _release(archive, archives.Metadata(files))
    if not distribution.imported:
        with closing(sqlite3.connect(cache / f"{distribution.name}.sqlite")) as outlines:
            return release, linking.names(files, distribution.import_names, outlines)
    # The oldest Python that it runs on is of its time, and so are the last releases of its requirements for that.
    minor = next(each for each in range(archive.python or 8, 100) if f"3.{each}.99" in release.requires_python)
    options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--python-version=3.{minor}.99"]
    with tempfile.TemporaryDirectory() as folder:  # all releases, unpacked with their requirements, take 18 GB
        wanted = [str(archive.path), *distribution.beside.split()]
        run([sys.executable, "-m", "pip", "install", *options, "--target", folder, *wanted])
        return release, _inventory(_interpreter(minor, cache), Path(folder), distribution.import_names)


def _interpreter(minor: int, cache: Path) -> Path:
    python = cache / f"python3.{minor}/bin/python"
    if not python.exists():
        run(["micromamba", "create", "--yes", "--prefix", python.parents[1], "-c", "conda-forge", f"python=3.{minor}"])
    return python


def _inventory(python: Path, packages: Path, import_names: list[str]) -> Words:
    with tempfile.TemporaryDirectory() as folder:  # also the working directory, since some modules write when imported
        answer = Path(folder, "answer.json")
        run([python, "-I", "-S", _INVENTORY, answer, packages if import_names else folder, *import_names], folder)
        words: Words = json.loads(answer.read_text())
        return words


def _release(archive: archives.Archive, declared: archives.Metadata) -> Release:
    dated = {each.name for each in (*ECOSYSTEM, *PACKAGES)}
    required = []
    optional: dict[str, str] = {}
    for line in declared.requires or ():
        with suppress(InvalidRequirement):
            requirement = Requirement(re.sub(r"([<>]=?[\d.]+)\.\*", r"\1", line))  # as old pips read ">=1.9.*"
            if "extra" not in str(requirement.marker):
                required.append(str(requirement))
            elif requirement.specifier and canonicalize_name(requirement.name) in dated:
                optional.setdefault(requirement.name, f"{requirement.name}{requirement.specifier}")
    python = SpecifierSet(f"<3.{archive.newest_python + 1}" * bool(archive.newest_python))
    with suppress(InvalidSpecifier):
        python &= re.sub(r"([<>]=?[\d.]+)\.\*", r"\1", (declared.metadata.get_all("Requires-Python") or [""])[0])
    lines = "\n".join(required), "\n".join(optional.values())
    return Release(archive.series, archive.version, archive.date, str(python), *lines)


def write(folder: Path, distribution: Distribution, surveyed: Iterable[tuple[Release, Words]]) -> None:
    """Write a distribution's table, and its import names into the index of all tables."""
    name = distribution.name
    releases: list[Release] = []
    seen: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))  # a bit for each release; "" is the owner
    for index, (release, words) in enumerate(surveyed):
        if not words[""]:
            raise SurveyError(f"{name} {release.version} has none of the modules that packages.py names")
        releases.append(release)
        for owner, members in words.items():
            for word in ("", *members):
                seen[owner][word] |= 1 << index
    if not releases:
        raise SurveyError(f"the index offers no release of {name}")
    series = [each.series for each in releases]
    owners = {owner: rows for owner, words in seen.items() if (rows := _rows(words, series))}
    lines = [
        _HEAD,
        f"dynamic = {json.dumps(distribution.dynamic)}",
        "[releases]",
        *map(_line, releases),
        *table.sections(owners, sys.maxsize),
        "",
    ]
    (folder / f"{name}.toml.zst").write_bytes(zstd.compress("\n".join(lines).encode(), options=_PACKING))

    tops = (word[:-1] for word in seen[""] if word)
    modules = [
        each
        for top in tops
        for each in ([f"{top}.{w[:-1]}" for w in seen[top] if w[-1:] == "/"] if top == "google" else [top])
    ]
    path = folder / "modules.toml"
    known = (parse(path.read_text()) if path.exists() else {}) | {name: " ".join(sorted(modules))}
    path.write_text(_HEAD + "".join(f"{table.row(each, known[each].split())}\n" for each in sorted(known)))


def _line(release: Release) -> str:
    fields = release._asdict().items()
    values = (
        f"{key} = {value if isinstance(value, date) else json.dumps(value)}"
        for key, value in fields
        if value and key != "series"
    )
    return f'"{release.series}" = {{ {", ".join(values)} }}'


def _rows(words: dict[str, int], series: list[str]) -> dict[Span, list[str]]:
    """Return an owner's words by their spans. Releases that lack the owner do not count."""
    living = [index for index in range(len(series)) if words[""] >> index & 1]
    by_releases = defaultdict(list)
    for word, releases in words.items():
        if word:
            by_releases[releases].append(word)
    rows: dict[Span, list[str]] = defaultdict(list)
    for releases, members in by_releases.items():
        for has, stretch in groupby(living, lambda index: releases >> index & 1):  # noqa: B023
            if has:
                first, *_, last = list(stretch) * 2
                rows[Span(series[first] * (first != living[0]), series[last + 1] if last != living[-1] else "")] += (
                    members
                )
    return {span: _shortened(members) for span, members in rows.items()}


def _shortened(words: list[str]) -> list[str]:
    """Return a row with one word for each function, and without the repeated name in "x=a.x"."""
    plain = []
    functions: dict[str, list[str]] = defaultdict(list)
    for word in sorted(words):
        name, opening, keyword = word.removesuffix(")").partition("(")
        if opening:
            functions[name] += [keyword] * bool(keyword)
        else:
            name, _, target = word.partition("=")
            plain.append(word.removesuffix(name) if target.endswith(f".{name}") else word)
    return sorted(plain + [f"{name}({','.join(keywords)})" for name, keywords in functions.items()])


def main() -> None:
    known = {each.name: each for each in ECOSYSTEM}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="DISTRIBUTION", help="some of those in packages.py, or else all")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchtriage-api-dates")
    parser.add_argument("--cache", type=Path, default=cache, help="where downloads are kept")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"add a line to packages.py for {', '.join(sorted(unknown))}")
    gc.set_threshold(1_000_000)  # syntax trees have no cycles, and searching them for some slows parsing
    for name in options.names or known:
        try:
            write(Path(FOLDER), known[name], surveys(known[name], options.cache.absolute()))
        except SurveyError as error:
            sys.exit(str(error))
        print(f"{name}: {Path(FOLDER, f'{name}.toml.zst').stat().st_size // 1000} kB", flush=True)


if __name__ == "__main__":
    main()
