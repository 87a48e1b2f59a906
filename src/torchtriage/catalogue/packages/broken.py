"""Packages whose files are not those of one release."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.engine.naming import counted
from torchtriage.model.diagnosis import Diagnosis
from torchtriage.model.report import Fix

if TYPE_CHECKING:
    from torchtriage.packages.installed import Distribution
    from torchtriage.packages.parties import Package, Parties

AFRESH = ("--force-reinstall", "--no-deps")
_NO_METADATA = r"compare versions for ([\w-]+).{0,40}found=None|No such file or directory: \S+?(\w+)-[\w.+]+\.dist-info"
_MIXED_OPENCV = r"partially initialized module cv2|cv2\.dnn has no attribute DictValue|name _registerMatType"
_MIXED = r"""(?x) cannot\ contain\ null\ bytes | marshal\ data | already\ has\ a\ docstring
    | extension\ was\ built\ for\ another\ version"""


class PackageBroken(Diagnosis, id="package-broken"):
    """A package is half installed, overwritten by another, or a mix of two releases.

    Distributions such as `opencv-python` and `opencv-python-headless` write the same files, and uninstalling one
    deletes the other's. An interrupted install, or an upgrade under a running kernel, has the same effect.
    Fix: Reinstall it with `--force-reinstall --no-deps`, and restart the kernel.
    """

    of_any_framework = True


def reinstall(parties: Parties, package: Package) -> Fix:
    text = f"reinstall {package.name}"
    if not package.is_known or package.name in TORCH or (package.distribution and not package.distribution.from_index):
        return Fix(f"uninstall and {text}, from where it was installed")
    if not package.version:  # a bare name would bring the newest release
        return Fix(f"{text} at its present version, with `pip install {' '.join(AFRESH)}`")
    return parties.install(text, *AFRESH, f"{package.name}=={package.version}", keep=False)


def damaged(error: Error, module: str) -> Diagnosis | None:
    """Return the diagnosis if the environment shows that the module's package is not whole."""
    distribution = error.parties.package(module).distribution
    return of_distribution(error.parties, distribution) if distribution else None


def said_to_be_damaged(error: Error) -> Diagnosis | None:
    """Return the diagnosis for an error that only a damaged or mixed installation gives."""
    innermost = next((one for one in reversed(error.frames) if one.package not in ("python", "packaging")), None)
    package = error.parties.owner(innermost)
    said = error.says(_NO_METADATA)
    if said or (error.says("got NoneType") and error.hit.within(r"packaging/version", 1)):
        name = (said[1] or said[2]) if said else "a package"
        return PackageBroken.likely(
            f"the metadata of {name} is empty or gone, as after an interrupted install",
            "delete its leftover `.dist-info` folders in site-packages, and reinstall it",
        )
    in_torch = package and package.name == "torch" and innermost and innermost.function == "<module>"
    if package and (
        error.says(_MIXED) or (in_torch and error.says(r"^module torch\b|^cannot import name \w+ from torch"))
    ):
        return inconsistent(error, package, f"{package} does not load")
    if error.says(_MIXED_OPENCV):
        return inconsistent(error, error.parties.package("cv2"), "OpenCV lacks a part of itself")
    if not error.frames and error.says(rf"{_MIXED} | ^DLL\ load\ failed"):
        advice = "reinstall it with `pip install --force-reinstall --no-deps`, and restart a notebook's kernel"
        return PackageBroken.likely("a package does not load, so its files are damaged or from two releases", advice)
    return None


def of_distribution(parties: Parties, distribution: Distribution) -> Diagnosis | None:
    package = parties.named(distribution.name)
    if lost := distribution.lost_files:
        message = f"{package} has lost {counted(len(lost), 'file')}, such as {min(lost, key=len)}"
        return PackageBroken.certain(message, reinstall(parties, package))
    rivals = [one.name for one in parties.installed.rivals(distribution)] if parties.installed else []
    # The variant with the longer name, such as opencv-contrib-python or mmcv-full, as a rule holds more.
    kept, *others = sorted({package.name, *rivals}, key=lambda name: ("headless" not in name, -len(name), name))
    if not others:
        return None
    fix = reinstall(parties, parties.named(kept))
    command = fix.command and f"{parties.uninstall(*others)} && {fix.command}"
    message = f"{' and '.join([kept, *others])} overwrite each other's files"
    return PackageBroken.likely(message, Fix(f"uninstall {' and '.join(others)}, and {fix.text}", command))


def inconsistent(error: Error, package: Package, why: str) -> Diagnosis:
    """Return the diagnosis for a package that lacks what its own release has."""
    from torchtriage.knowledge.ecosystem import distributions_of

    twins = distributions_of(package.module)
    restart = error.parties.in_notebook and "restart the kernel, which keeps the old modules after an upgrade"
    return PackageBroken.likely(
        f"{why}, so its files are incomplete or from two releases",
        restart or None,
        reinstall(error.parties, package),
        f"if several of {', '.join(twins[:3])} are installed, uninstall all of them first" if len(twins) > 1 else None,
        "if that does not help, uninstall it and delete what is left of its folder first",
    )
