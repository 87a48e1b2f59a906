"""Releases that do not go together, and the ways to bring them together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.catalogue.stack.installing import either
from torchtriage.knowledge.versions import dotted, minor_of, numbers
from torchtriage.model.diagnosis import Advice, Diagnosis
from torchtriage.model.report import Fix

if TYPE_CHECKING:
    from packaging.requirements import Requirement

    from torchtriage.knowledge.ecosystem import Release
    from torchtriage.packages.choice import Moves
    from torchtriage.packages.parties import Package, Parties


class PackageVersionMismatch(Diagnosis, id="package-version-mismatch"):
    """The installed release of a package lacks, or has changed, what its caller uses.

    The caller is your code or another package. It was written for an earlier or a later release, and its requirements
    did not say so, or a later install overrode them.
    Fix: Install the release that the finding names. Or move the other side: upgrade the caller, or edit the line.
    """

    of_any_framework = True


def who(caller: Package | None) -> str:
    return str(caller) if caller else "the code"


def as_of(whose: str) -> str:
    """Return the advice to resolve all packages as of somebody's date."""
    return f"take the releases of {whose} date, with `uv pip install --exclude-newer YYYY-MM-DD`"


def keyword_of(name: str) -> str:
    """Return the keyword in a history's name such as "a.f(keyword)"."""
    return name.rpartition("(")[2].rstrip(")")


def dated(
    error: Error, what: str, callee: Package, good: Sequence[Release], caller: Package | None, edit: str | None = None
) -> Diagnosis:
    """Return the mismatch where only these releases will do. `what` is a clause on the caller, with `{when}` in it."""
    releases = callee.history.releases if callee.history else ()
    if callee.version and callee.release in good and not callee.distribution:
        callee = replace(callee, version=None)  # the text named another version than the one that failed
    if not callee.version and (gaps := [one for one in releases if one not in good and one.date > good[0].date]):
        good = [one for one in good if one.date < gaps[-1].date]  # it came back later, perhaps as something else
    own = numbers(callee.version or "")
    earlier = [one for one in good if numbers(one.version) < own] if own else [] if releases[-1] in good else good
    if earlier:
        after = [one for one in releases if numbers(one.version) > numbers(earlier[-1].version)]
        when = f"before {after[0].series}" if after else f"up to {earlier[-1].version}"
    else:
        when = f"from {good[0].series} on"
    have = f", and {callee.version} is installed" if callee.version else ""
    moves = error.parties.moves(callee, good, caller)
    move = moving(error.parties, moves, bool(earlier)) if moves else None
    other = (
        edit if caller is None else upgrade(error.parties, caller) if earlier else older(error.parties, caller, callee)
    )
    stuck = None if move else f"no such release of {callee.name} fits this Python, torch and the other packages"
    fixes = [move, other or (None if move else "bring the code up to date, or give it an environment of its own")]
    diagnosis = PackageVersionMismatch.certain(what.replace("{when}", f"{callee.name} {when}") + have)
    return diagnosis.advising(*either(*fixes)).noting(stuck)


def moving(parties: Parties, moves: Moves, back: bool | None) -> Fix:
    """Return the fix that installs these releases. `back` is None where the first is not installed at all."""
    (name, release), *others = moves.items()
    verb = f"install {name}" if back is None else f"{'downgrade' if back else 'upgrade'} {name} to"
    along = f", with {', '.join(f'{other} {one.version}' for other, one in others)}" if others else ""
    pins = (f"{name}=={one.version}" for name, one in moves.items())
    return parties.install(f"{verb} {release.version}{along}", *pins, keep=False)


def upgrade(parties: Parties, *packages: Package) -> Fix:
    """Return the fix that takes the newest releases which go with this torch."""
    text = f"upgrade {' and '.join(one.name for one in packages)}"
    if all(one.is_known and one.name not in TORCH for one in packages):
        return parties.install(text, "--upgrade", *(one.name for one in packages))
    return Fix(f"{text}, from the index or the clone that it came from")


def older(parties: Parties, caller: Package, callee: Package) -> Advice:
    """Return the fix that takes the caller back to the time of the package that it calls."""
    then = callee.release
    if then and caller.history:
        releases = [one for one in caller.history.releases if one.date <= then.date and one != caller.release]
        if moves := parties.moves(replace(caller, version=caller.version or "9999"), releases, None):
            return moving(parties, moves, True)
    return f"install an older {caller.name}"


def meeting(parties: Parties, requirement: Requirement, caller: Package | None = None) -> Fix:
    """Return the fix that satisfies a requirement with the nearest release."""
    from torchtriage.packages.installed import allows

    package = parties.named(requirement.name)
    if package.history and package.distribution and not requirement.extras:
        good = [one for one in package.history.releases if allows(requirement, one.version)]
        if moves := parties.moves(package, good, caller):
            return moving(parties, moves, numbers(moves[package.name].version) < numbers(package.version or ""))
    wanted = parties.combined(requirement)
    return parties.install(f"install {wanted}", wanted)


def unmet(error: Error, caller: Package | None, callee: Package) -> Diagnosis | None:
    """Return the mismatch where the caller, or the project, asks for another release than the installed one."""
    from torchtriage.packages.installed import allows

    parties = error.parties
    if callee.distribution is None or callee.name in TORCH:
        return None
    wanted = parties.present.requires.get(caller.name, ()) if caller else parties.project_requires.values()
    for one in wanted:
        if one.name == callee.name and not allows(one, callee.distribution.version):
            return declared(parties, one, caller, callee)
    return None


def declared(parties: Parties, requirement: Requirement, caller: Package | None, callee: Package) -> Diagnosis:
    source = caller or "requirements.txt"
    message = f"{source} requires {callee.name}{requirement.specifier}, and {callee.version} is installed"
    too_old = "<" not in str(requirement.specifier) and "==" not in str(requirement.specifier)
    other = None if not caller else older(parties, caller, callee) if too_old else upgrade(parties, caller)
    fix = None if callee.name in TORCH else meeting(parties, requirement, caller)
    return PackageVersionMismatch.likely(message, *either(fix, other))


def undated(error: Error, what: str, callee: Package, caller: Package | None, gone: bool = False) -> Diagnosis:
    """Return the mismatch where no history says which releases will do. With `gone`, they are earlier ones."""
    if found := unmet(error, caller, callee):
        return found.noting(what)
    parties = error.parties
    earlier = _previous_series(parties, callee, gone)
    if caller is None:
        fixes: list[Advice] = [
            earlier,
            f"install the version of {callee.name} that the project names: pin it, or upgrade it if the code is newer",
            "if the project comes with its own copy or fork, run `pip install -e .` in that clone",
            as_of("the code's"),
        ]
    else:
        fixes = [
            _of_its_day(parties, callee, caller) or earlier,
            upgrade(parties, *(one for one in (caller, callee) if one.name not in TORCH)),
            as_of(f"{caller.name}'s"),
        ]
    return PackageVersionMismatch.likely(what, *either(*fixes))


def _previous_series(parties: Parties, callee: Package, gone: bool) -> Fix | None:
    """Return the fix that goes back one major release, which is where most packages remove things.

    Before 2.0 that is too long a step. One minor release is offered then, if the thing is known to be gone.
    """
    if not (parties.installed and callee.distribution and callee.is_known) or callee.name in TORCH:
        return None
    major, minor = minor_of(callee.distribution.version)
    bound, last = (f"{major}", f"{major - 1}.999") if major > 1 else (f"{major}.{minor}", f"{major}.{minor - 1}.999")
    if not ((major > 1 and not callee.history) or (gone and (major > 1 or minor > 0))):
        return None
    if not all(one.specifier.contains(last) for _, one in parties.installed.demands_on(callee.name)):
        return None
    return parties.install(f"if the code is older than {callee.name} {bound}, go back", f"{callee.name}<{bound}")


def _of_its_day(parties: Parties, callee: Package, caller: Package) -> Fix | None:
    """Return the fix that takes the callee to what the caller was released with."""
    from torchtriage.packages.installed import parsed

    if caller.release and callee.history and callee.version:
        then = [one for one in callee.history.releases if one.date <= caller.release.date][-1:]
        if then != [callee.release] and (moves := parties.moves(callee, then, caller)):
            return moving(parties, moves, numbers(then[0].version) < numbers(callee.version))
    # Failing that, the lowest series that the installed packages accept is one that they were tested with.
    demands = [one for wanted in parties.present.requires.values() for one in wanted if one.name == callee.name]
    floors = [minor_of(bound.version) for one in demands for bound in one.specifier if bound.operator in (">=", ">")]
    if not (floors and callee.is_known and callee.version) or callee.name in TORCH:
        return None
    major, minor = max(floors)
    if numbers(callee.version)[0] > major + 1:
        return None  # a floor so far down was never raised, and says nothing of what was tested
    ceiling = (major + 1,) if major else (0, minor + 1)
    below = next(parsed([f"{callee.name}<{dotted(ceiling)}"]))
    return meeting(parties, below) if numbers(callee.version) >= ceiling else None
