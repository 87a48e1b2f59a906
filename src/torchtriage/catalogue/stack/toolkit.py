"""The CUDA toolkit that builds extensions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchtriage.catalogue.stack.evidence import sources
from torchtriage.catalogue.stack.installing import either, install
from torchtriage.engine import commands
from torchtriage.engine.case import Case, Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.knowledge import toolkits
from torchtriage.knowledge.architectures import read_arch_list
from torchtriage.knowledge.versions import dotted, is_older, minor_of, numbers, within
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.report import Fix
from torchtriage.model.stack import Capability, Gpu, Stack
from torchtriage.stack import drivers
from torchtriage.stack.builds import builds_of, cuda_of, cuda_versions
from torchtriage.stack.commands import arch_list_command
from torchtriage.stack.judgement import Part, on_stack
from torchtriage.stack.kernels import match_builds
from torchtriage.stack.names import gpu_label, series, torch_label
from torchtriage.stack.search import nearest, plans_for

BUILD_FAILED = r"compil|build|ninja|nvcc|setup\.py|cannot open shared|exit (?:status|code)|exited-with-error"
NO_CUDA_HOME = (
    "CUDA_HOME {environment variable is not set|does not exist|is not set|not found}",
    "Cannot find CUDA_HOME",
)
UNKNOWN_TO_TORCH = (
    "Unknown CUDA arch ({arch:text}) or GPU not supported",
    "Unsupported CUDA arch ({arch:text})",
    "'{arch:word}' is not a recognized processor for this target",
)
_TORCH_CHECKS_NVCC = "1.10-"
_PASCAL = (6, 0)  # every toolkit that is still met knows the earlier architectures


class ToolkitTooOldForGpu(Diagnosis, id="toolkit-too-old-for-gpu"):
    """The CUDA compiler does not know the requested architecture.

    nvcc, NVRTC and ptxas know only the architectures that existed when they were released. PyTorch asks them for the
    architecture of the installed GPU unless told otherwise.
    Fix: Use a toolkit that knows the GPU, or build for an earlier architecture of the same major version.
    """

    @classmethod
    def inside(cls, build: str, target: str) -> Diagnosis:
        """Return the fault of the NVRTC or ptxas that comes with a build of PyTorch."""
        return cls.certain(f"the compiler inside {build} does not know {target}")


class ToolkitDroppedArch(Diagnosis, id="toolkit-dropped-arch"):
    """The CUDA compiler has dropped the requested architecture.

    CUDA 9 dropped Fermi, CUDA 11 the first Kepler cards, CUDA 12 all of Kepler, and CUDA 13 everything before Turing.
    Old build scripts often name these explicitly.
    Fix: Take the architecture out of the build's list, or use an older toolkit if the GPU needs it.
    """


class ToolkitTorchMismatch(Diagnosis, id="toolkit-torch-mismatch"):
    """nvcc and PyTorch are for different CUDA versions.

    An extension is compiled by the system's toolkit but runs on PyTorch's CUDA runtime. PyTorch refuses another major
    version; some packages also refuse another minor.
    Fix: Point `CUDA_HOME` at a toolkit of PyTorch's CUDA version, or install the PyTorch build for the toolkit.
    """

    @classmethod
    def compiled(cls, extension: str | None, nvcc: str | None = None) -> Diagnosis:
        toolkit = f"CUDA {nvcc}, which is not" if nvcc else "another CUDA than"
        return cls.likely(
            f"{extension or 'an extension'} was compiled with {toolkit} PyTorch's",
            "delete the build folder, and rebuild it with the toolkit of `torch.version.cuda`",
            commands.env("compare the two"),
        )


class ToolkitMissing(Diagnosis, id="toolkit-missing"):
    """A build needs the CUDA toolkit and cannot find it.

    PyTorch's wheels hold the CUDA runtime but no compiler. Neither the driver nor a `runtime` container image has nvcc
    or the headers.
    Fix: Install the toolkit of PyTorch's CUDA version and set `CUDA_HOME`, or use a prebuilt wheel of the extension.
    """


@on_stack[Part.TOOLKIT]
def unfit_toolkit(stack: Stack) -> list[Diagnosis]:
    """Return its faults in the order in which a build would meet them."""
    if not numbers(stack.nvcc or ""):
        return []
    nvcc = dotted(minor_of(stack.nvcc or ""))
    against_torch, against_gpus = list(_against_torch(stack, nvcc)), list(_against_gpus(stack, nvcc))
    torch_checks_first = stack.torch is None or within(stack.torch, _TORCH_CHECKS_NVCC)
    return against_torch + against_gpus if torch_checks_first else against_gpus + against_torch


def _against_torch(stack: Stack, nvcc: str) -> Iterator[Diagnosis]:
    usable = [cuda for cuda in cuda_versions(match_builds(stack)[1]) if not drivers.is_too_old(stack, cuda)]
    versions = usable or cuda_versions(builds_of(stack))
    if versions and all(minor_of(cuda)[0] != minor_of(nvcc)[0] for cuda in versions):
        note = "extensions need the same major version; PyTorch itself ignores the system's toolkit"
        yield _mismatch(stack, nvcc, versions).noting(note)
    elif len(versions) == 1 and versions != [nvcc]:
        warning = replace(_mismatch(stack, nvcc, versions), fixes=()).hedged().ranked(Standing.WARNING)
        yield warning.noting("another minor version normally builds extensions well")


def _mismatch(stack: Stack, nvcc: str, versions: Sequence[str]) -> Diagnosis:
    """Advise torch's toolkit, or else the nearest torch that was built for this toolkit's major version."""
    message = f"nvcc is CUDA {nvcc}, but {torch_label(stack)} was built for CUDA {series(versions, 'or')}"
    major = minor_of(nvcc)[0]
    serves_gpus = all(toolkits.best_target(nvcc, gpu.capability) for gpu in stack.gpus)
    plans = plans_for(stack) if stack.torch and serves_gpus and major != minor_of(versions[-1])[0] else []
    plan = nearest(stack, [plan for plan in plans if minor_of(plan.cuda)[0] == major])
    other_torch = install(stack, plan) if plan else None if stack.torch else "use the PyTorch build for your toolkit"
    return ToolkitTorchMismatch.certain(message, *either(_get_toolkit(versions[-1]), other_torch))


def _against_gpus(stack: Stack, nvcc: str) -> Iterator[Diagnosis]:
    asked = [arch.capability for arch in read_arch_list(stack.arch_list or "")[0]]
    targets = {capability: f"{dotted(capability)}, which TORCH_CUDA_ARCH_LIST asks for" for capability in asked}
    targets = targets or {gpu.capability: f"the {gpu_label(gpu)}" for gpu in stack.gpus}
    if too_new := [capability for capability in targets if toolkits.predates(nvcc, capability)]:
        fault = _not_yet_known(stack, max(too_new), targets[max(too_new)])
        yield fault.hedged() if arch_list_command(stack, nvcc) else fault
    if dropped := [capability for capability in targets if toolkits.has_dropped(nvcc, capability)]:
        yield _dropped(stack, min(dropped), targets[min(dropped)])


def _not_yet_known(stack: Stack, capability: Capability, target: str) -> Diagnosis:
    first = toolkits.first_cuda(capability)
    command = stack.nvcc and arch_list_command(replace(stack, gpus=stack.gpus or (Gpu("", capability),)), stack.nvcc)
    return ToolkitTooOldForGpu.certain(
        f"{_nvcc(stack)} cannot compile for {target}" + (f": that needs CUDA {first} or newer" if first else ""),
        *either(
            command and Fix("build for an architecture that both know", command),
            _get_toolkit_beyond(stack, first, "newer") if first else _get_toolkit("of a later version"),
        ),
    )


def _dropped(stack: Stack, capability: Capability, target: str) -> Diagnosis:
    last = toolkits.last_cuda(capability) or ""
    narrower = Fix(
        "set TORCH_CUDA_ARCH_LIST to your GPU's capability alone, or take this one out of the `-gencode` flags",
        arch_list_command(stack, stack.nvcc),
    )
    is_needed = any(gpu.capability == capability for gpu in stack.gpus)
    return ToolkitDroppedArch.certain(
        f"{_nvcc(stack)} no longer compiles for {target}: the last that does is CUDA {last}",
        *either(None if is_needed else narrower, _get_toolkit_beyond(stack, last, "older")),
    )


def _nvcc(stack: Stack) -> str:
    return f"nvcc {stack.nvcc}" if stack.nvcc else "nvcc"


def _get_toolkit(version: str) -> str:
    return f"install CUDA toolkit {version}, and point CUDA_HOME at it"


def _get_toolkit_beyond(stack: Stack, limit: str, direction: str) -> str:
    own = cuda_of(stack)
    if own and (minor_of(own) >= minor_of(limit) if direction == "newer" else minor_of(own) <= minor_of(limit)):
        return _get_toolkit(own)
    major = minor_of(limit)[0]
    other_torch = f"; torch must then be a CUDA {major} build too" if own and minor_of(own)[0] != major else ""
    return _get_toolkit(f"{limit} or {direction}") + other_torch


def requested_capability(hit: Hit) -> Capability | None:
    """Return the architecture that the message names, or else the GPU's."""
    digits, gpus = re.search(r"(\d{1,2})\.?(\d)(?!\d)", hit["arch"]), hit.case.facts.stack.gpus
    return (int(digits[1]), int(digits[2])) if digits else gpus[0].capability if gpus else None


@on(
    "Unsupported gpu architecture '{arch:word}'",
    "Value '{arch:word}' is not defined for option 'gpu-{name|architecture}'",
    *UNKNOWN_TO_TORCH,
    "invalid value for --gpu-architecture",
    LinePattern("does not support target", r"does not support target \W(?P<arch>(?:sm|compute)_\d{2,3}\w?)"),
    "PTX .version {...8} does not support .target {arch:word}",
)
def unknown_architecture(hit: Hit) -> Diagnosis | None:
    case, stack, capability = hit.case, hit.case.facts.stack, requested_capability(hit)
    if not (hit["arch"] or case.may_be_torch or hit.error or stack.gpus):
        return None
    target = f"architecture {dotted(capability)}" if capability else "the GPU"
    if capability and hit["arch"] and _was_dropped(case, capability):
        fault = _dropped(stack, capability, target)
    elif capability and hit["arch"] and not case.mentions("triton") and not case.said("Internal Triton PTX"):
        fault = _not_yet_known(stack, capability, target)
    else:
        first = capability and toolkits.first_cuda(capability)
        later = commands.env(f"find a build for {f'CUDA {first} or newer' if first else 'a newer CUDA'}")
        fault = ToolkitTooOldForGpu.inside(torch_label(stack), target).advising(later)
        if "gpu-name" in hit.message:
            command = "export TRITON_PTXAS_PATH=/usr/local/cuda/bin/ptxas"
            fault = fault.advising(Fix("or give Triton the assembler of a toolkit that is new enough", command))
    return (fault if capability else fault.hedged()).citing(*sources(case, "nvcc")).explaining(text=BUILD_FAILED)


def _was_dropped(case: Case, capability: Capability) -> bool:
    """nvcc has one message for architectures before and after its time. Any version in the text shows which."""
    stack = case.facts.stack
    hint = stack.nvcc or next(iter(case.facts.loose_cuda), None) or cuda_of(stack)
    is_old = is_older(hint, "11") if hint else case.torch_before("1.7") or is_older(stack.python or "3.99", "3.8")
    return bool(toolkits.last_cuda(capability)) and not (is_old and capability >= _PASCAL)


@on(
    "detected CUDA version ({nvcc:text}) mismatches the version that was used to compile{?} PyTorch ({torch:text})",
    "Installed CUDA version {nvcc:word} does not match the version torch was compiled with {torch:word}",
    "mismatches the version that was used to compile",
    "with a version of Cuda that does not match the version used to compile Pytorch",
)
def other_cuda(hit: Hit) -> Diagnosis:
    stack = hit.case.facts.stack
    nvcc, cuda = hit["nvcc"] or stack.nvcc, hit["torch"] or stack.cuda
    message = "the toolkit that builds the extension is not PyTorch's CUDA"
    unnamed = ToolkitTorchMismatch.certain(message, _get_toolkit(cuda or "of `torch.version.cuda`"))
    fault = _mismatch(stack, nvcc, [cuda]) if nvcc and cuda else unnamed
    return fault.explaining(text=BUILD_FAILED + "|has no attribute")


@on("FlashAttention{|-3} is only supported on CUDA {least:word} and above")
def too_old_for_flash_attention(hit: Hit) -> Diagnosis:
    message = f"the nvcc that builds flash-attn is older than CUDA {hit['least']}"
    advice = _get_toolkit_beyond(hit.case.facts.stack, hit["least"], "newer")
    return ToolkitTorchMismatch.certain(message, advice, "or install a prebuilt wheel").explaining(text=BUILD_FAILED)


@on(
    *NO_CUDA_HOME,
    "nvcc was not found",
    "{which|where}', 'nvcc']' returned non-zero exit status",
    "nvcc: {command |}not found",
    "No such file or directory: {...120}nvcc",
    "nvcc{| failed}: No such file or directory",
    "{cuda_runtime|cuda_runtime_api|cuda|cuda_fp16|cuda_bf16}.h: No such file or directory",
    "{cusparse|cublas_v2|cusolverDn|crt/host_defines}.h: No such file or directory",
    "fatal error: {cuda_runtime|cuda_runtime_api|cuda|cusparse|cublas_v2|cusolverDn}.h:",
    "Cannot open include file: 'cuda{|_runtime|_runtime_api}.h'",
    "nvcc binary could not be located",
    "No CMAKE_CUDA_COMPILER could be found",
    "Could not find nvcc",
    "{cannot find|could not find} the CUDA libraries",
    "thrust/complex.h: No such file",
    "{cuda_runtime|cuda_runtime_api|cusparse|cublas_v2}.h{ not found| file not found}",
)
def no_toolkit(hit: Hit) -> Diagnosis:
    diagnosis = ToolkitMissing.certain(
        "building this needs nvcc and the CUDA headers, which PyTorch's wheels and the driver do not include",
        _get_toolkit(f"{cuda_of(hit.case.facts.stack) or ''} (in Docker, a `devel` image)".lstrip()),
        "or use a prebuilt wheel of the package",
    ).explaining(text=BUILD_FAILED)
    # DeepSpeed prints its table of what it could build at every start.
    return diagnosis.ranked(Standing.WARNING) if "....." in hit.line.text else diagnosis
