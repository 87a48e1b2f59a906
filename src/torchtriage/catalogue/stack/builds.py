"""Which build of PyTorch is installed, or could be."""

import re
from collections.abc import Iterator
from dataclasses import replace

from torchtriage.catalogue.stack.evidence import running_stack, sources, stack_fault
from torchtriage.catalogue.stack.installing import way_out
from torchtriage.catalogue.stack.toolkit import NO_CUDA_HOME, ToolkitMissing
from torchtriage.catalogue.stack.vendors import build_for_the_named_card
from torchtriage.catalogue.stack.visibility import NoGpuVisible
from torchtriage.engine import commands
from torchtriage.engine.case import Case, Hit
from torchtriage.engine.rules import on
from torchtriage.knowledge import releases as known
from torchtriage.knowledge.builds import obstacle_for
from torchtriage.knowledge.releases import COMPANIONS, Release
from torchtriage.knowledge.versions import dotted, is_final, minor_of, numbers
from torchtriage.model.diagnosis import Diagnosis
from torchtriage.model.stack import Stack
from torchtriage.stack.builds import cuda_of, has_nvidia_hardware, platform_of
from torchtriage.stack.judgement import Part, on_stack
from torchtriage.stack.names import PLATFORM_NAMES, python_range, series, torch_label

TORCH_FAMILY = r"(?:py)?torch(?:vision|audio|text)?(?![\w-]*[a-z])"
_LAST_WHEELS = {
    "2.2.2": "the list ends at 2.2.2 on an Intel Mac, or for an x86_64 Python under Rosetta",
    "2.6.0": "the list ends at 2.6.0 where glibc is older than 2.28",
}
_NO_GPU = "without an NVIDIA GPU, use the device `cpu` or `mps`"
_SHORT_PASTE = 12  # lines; a longer one shows why pip failed


class CpuOnlyBuild(Diagnosis, id="cpu-only-build"):
    """This PyTorch was built without CUDA.

    The default wheel for Windows and macOS is CPU-only, and conda picks a CPU build when it cannot satisfy a CUDA one.
    No driver or toolkit makes such a build use a GPU.
    Fix: Uninstall it and install a CUDA build. On a machine without an NVIDIA GPU, choose the device at run time.
    """

    outranks = (ToolkitMissing,)

    @classmethod
    def of(cls, stack: Stack) -> Diagnosis:
        system = f" for {PLATFORM_NAMES[platform_of(stack)]}" if stack.wanted_from == "pypi" else ""
        gpu = f"the {stack.gpus[0].name}" if stack.gpus else "a GPU"
        return cls.certain(f"{torch_label(stack)}{system} is a CPU-only build, so it cannot use {gpu}")

    @classmethod
    def in_log(cls, case: Case) -> Diagnosis:
        stack = running_stack(case)
        diagnosis = cls.of(stack).citing(*sources(case, "cuda")).explaining(NoGpuVisible)
        if stack.os == "macos":
            return diagnosis.advising("macOS has no CUDA: use the device `mps` or `cpu`")
        if card := build_for_the_named_card(case):
            return diagnosis.advising(card[1])
        if stack.gpus or stack.torch:
            return diagnosis.advising(*way_out(stack)[:2])
        return diagnosis.advising(commands.env("install a CUDA build; to find the one for this GPU"), _NO_GPU)


class NoWheelForPlatform(Diagnosis, id="no-wheel-for-platform"):
    """The requested build does not exist for this platform.

    Each release has wheels for a few Python versions, for 64-bit systems only. Versions with a tag such as `+cu118`
    exist only on PyTorch's own index.
    Fix: Use a Python that the release supports, a release that supports this Python, or the index that holds the tag.
    """

    of_any_framework = True


@on_stack[Part.CUDA_SUPPORT]
def cpu_build_beside_gpu(stack: Stack) -> Iterator[Diagnosis]:
    if stack.cuda == "cpu" and stack.os != "macos" and (has_nvidia_hardware(stack) or stack.nvcc):
        yield CpuOnlyBuild.of(stack).advising(*way_out(stack))


@on(*NO_CUDA_HOME)
def cuda_home_ignored(hit: Hit) -> Diagnosis | None:
    note = "such a build ignores CUDA_HOME, so no CUDA extension can be built with it"
    return CpuOnlyBuild.in_log(hit.case).hedged().noting(note) if hit.case.facts.stack.cuda == "cpu" else None


@on("expected string or bytes-like object")
def cuda_version_is_none(hit: Hit) -> Diagnosis | None:
    """`cpp_extension` parses `torch.version.cuda`, which a CPU build leaves as None."""
    in_setup = hit.within(r"setup\.py") and hit.case.said("No CUDA runtime is found")
    return CpuOnlyBuild.in_log(hit.case).hedged() if in_setup or hit.within(r"_check_cuda_version") else None


@on_stack[Part.WHEEL]
def unavailable_build(stack: Stack) -> Iterator[Diagnosis]:
    if fault := missing_build(stack):
        yield fault.advising(*way_out(stack, keep_cpu=True))


def missing_build(stack: Stack) -> Diagnosis | None:
    """Return why a build that is yet to be installed does not exist."""
    torch = stack.torch or ""
    if stack.wanted_from is None or not is_final(torch):
        return None
    if releases := known.releases_matching(torch):
        faults = [_missing_from(release, stack) for release in [one for one in releases if not one.lts] or releases]
        return faults[-1] if all(faults) else None
    if known.may_be_newer_than_data(torch):
        return None
    older = [release.version for release in known.all_releases() if release.numbers < numbers(torch)]
    newer = [release.version for release in known.all_releases() if release.numbers > numbers(torch)]
    note = f"the nearest releases are {series(older[-1:] + newer[:1])}"
    return NoWheelForPlatform.certain(f"there is no torch {torch}").noting(note)


def _missing_from(release: Release, stack: Stack) -> Diagnosis | None:
    platform, cuda = platform_of(stack), cuda_of(stack)
    name, system = f"torch {stack.torch}", PLATFORM_NAMES[platform]
    pypi, anywhere = stack.wanted_from == "pypi", stack.wanted_from == "official"
    if pypi and release.on_pypi(platform) is None:
        return NoWheelForPlatform.certain(f"PyPI has no {name} for {system}")
    obstacle = obstacle_for(release.version, cuda, platform, stack, bool(stack.torchvision))
    if obstacle and not obstacle.installs and not stack.conda:
        return NoWheelForPlatform.certain(f"{name} has no wheel for {obstacle.system}").noting(obstacle.why)
    if not pypi and cuda and cuda not in release.possible_cuda_builds(platform, conda=anywhere):
        builds = release.cuda_builds(platform)
        return NoWheelForPlatform.certain(f"{name} has no official CUDA {cuda} build for {system}").noting(
            f"its builds there are for CUDA {series(builds)}" if builds else "it has no CUDA build there",
            "the CUDA version that nvidia-smi or nvcc shows is not PyTorch's" if anywhere else None,
        )
    python = dotted(minor_of(stack.python or ""))
    if len(numbers(stack.python or "")) < 2 or python in release.pythons(platform):
        return None
    if python not in release.torch_only_pythons(platform, pypi):
        message = f"{name} has no build for Python {python} on {system}"
        return NoWheelForPlatform.certain(message).noting(_pythons(release.version, stack))
    versions = {one: getattr(stack, one) or "" for one in COMPANIONS}
    own = [f"{one} {version}" for one, version in versions.items() if release in known.releases_for(one, version)]
    message = f"{name} has a wheel for Python {python}, but PyPI has none of {series(own, 'or')}"
    return NoWheelForPlatform.certain(message) if own and pypi and platform == "linux" else None


def _pythons(torch: str, stack: Stack) -> str | None:
    pythons = known.python_versions(torch, platform_of(stack))
    return f"torch {torch} needs Python {python_range(pythons)}" if pythons else None


@on(
    "Could not find a version that satisfies the requirement {wanted:text}(from",
    "No compatible version found for: {wanted:word}",
    "No matching distribution found for {wanted:text}",
    "Could not find suitable distribution for Requirement.parse('{wanted:text}')",
    "Distribution {wanted:text}@ registry{...200}can't be installed",
    "Unable to find installation candidates for {wanted:text}",
    "{wanted:word} is not a supported wheel on this platform",
    "Because {there is no version of|all versions of|only|} {wanted:text}{has no wheels|have no "
    "wheels|and you require|and your project}",
    "No module named 'tools.nnwrap'",
    "PyTorch does not currently provide packages for PyPI",
    "PackagesNotFoundError{...200}- {wanted:text}",
)
def no_wheel(hit: Hit) -> Diagnosis | None:
    case, wanted = hit.case, hit["wanted"].strip("`' ") or "torch"
    if not re.match(TORCH_FAMILY, wanted):
        return None
    diagnosis: Diagnosis = NoWheelForPlatform.certain(
        f"the index has no {re.split(r'[^A-Za-z0-9_.+=<>~-]', wanted)[0]} for this Python and system",
        "a version with a tag such as `+cu118` needs PyTorch's own index (`--index-url`)" if "+" in wanted else None,
        commands.env("see which builds exist for this Python"),
    )
    if pin := re.match(r"torch\W{1,3}(\d\.\d{1,2}(?:\.\d{1,2})?)", wanted):
        stack = replace(case.facts.stack, torch=pin[1], cuda=None, nvcc=None, wanted_from="wheel")
        fault = stack_fault(case, NoWheelForPlatform, stack=replace(stack, torchvision=None, torchaudio=None))
        diagnosis = (
            fault.citing(*sources(case, "torch", "python")) if fault else diagnosis.noting(_pythons(pin[1], stack))
        )
    if last := re.search(r"from versions: .{0,2000}, ([\d.]{5,8})\)", hit.message):
        diagnosis = diagnosis.noting(_LAST_WHEELS.get(last[1]))
    return diagnosis.explaining(text=r"Couldn't install|No module named 'torch")


@on("doesn't have a source distribution or wheel for the current platform")
def no_wheel_of_unnamed_package(hit: Hit) -> Diagnosis | None:
    """The paste has cut off the name, with which uv's message begins."""
    is_cut = not hit.case.said("@ registry")
    return no_wheel(hit) if is_cut and hit.case.reported(r"(?:add|install) torch\b") else None


@on("Couldn't install torch")
def installer_gave_up(hit: Hit) -> Diagnosis | None:
    diagnosis = no_wheel(hit) if len(hit.case.log.lines) <= _SHORT_PASTE else None
    return diagnosis and diagnosis.hedged()
