"""A build of PyTorch has no code for this GPU."""

import re
from collections.abc import Iterator
from dataclasses import replace

from torchtriage.catalogue.processes.gpu_memory import GpuOutOfMemory
from torchtriage.catalogue.stack.driver import DriverTooOld
from torchtriage.catalogue.stack.evidence import (
    GPU_ERRORS,
    extension_in,
    gpu_is_supported,
    running_stack,
    sources,
    stack_doubt,
    stack_fault,
)
from torchtriage.catalogue.stack.extensions import ExtensionWrongArch
from torchtriage.catalogue.stack.features import GpuLacksFeature
from torchtriage.catalogue.stack.installing import way_out
from torchtriage.catalogue.stack.toolkit import UNKNOWN_TO_TORCH, ToolkitTooOldForGpu, requested_capability
from torchtriage.catalogue.stack.visibility import NoGpuVisible
from torchtriage.engine import commands
from torchtriage.engine.case import Case, Hit
from torchtriage.engine.rules import on
from torchtriage.knowledge import releases as known
from torchtriage.knowledge import toolkits
from torchtriage.knowledge.architectures import read_arch_list
from torchtriage.knowledge.packages import EXTENSIONS
from torchtriage.knowledge.versions import dotted, is_final, is_older, minor_of, within
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized
from torchtriage.model.stack import Stack
from torchtriage.stack.builds import cuda_versions, platform_of
from torchtriage.stack.judgement import Part, on_stack
from torchtriage.stack.kernels import Lack, Misfit, match_builds
from torchtriage.stack.names import PLATFORM_NAMES, series, the_gpu, torch_label

_VICTIMS = (GpuOutOfMemory, ExtensionWrongArch, NoGpuVisible)
_VOLTA, _TURING = (7, 0), (7, 5)  # no official build has dropped a later GPU than Volta, or predated an earlier one
_ADA = (8, 9)
_EXTENSION_ERROR = r"cudaCheckError|CUDA kernel failed|error in \w{1,60}_\w{1,60}:"
_EXTENSION_CALL = r"(?<!torch\.)\b_C\.(?!_)|_cuda\.\w{1,60}\(|_ext\.|ext_module"


class GpuTooNew(Diagnosis, id="gpu-too-new"):
    """The build has no code for a GPU this recent.

    A PyTorch build and its cuBLAS and cuDNN hold machine code for a fixed list of architectures. On a later GPU,
    `torch.cuda.is_available()` is still true, and the first real kernel fails with a message about kernel images,
    cuBLAS, cuDNN or an invalid argument. Installing a newer system toolkit changes nothing, because wheels bring their
    own CUDA.
    Fix: Install a PyTorch build for a CUDA that knows the GPU, then rebuild compiled extensions. `torchtriage env`
    names the nearest one.
    """

    outranks = (ToolkitTooOldForGpu,)

    @classmethod
    def perhaps(cls) -> Diagnosis:
        return cls.possibly("the GPU may be newer than the PyTorch build")


class GpuTooOld(Diagnosis, id="gpu-too-old"):
    """The build no longer includes code for this GPU.

    Each PyTorch build leaves out the oldest architectures. The same release often has a variant for an older CUDA that
    still covers the card.
    Fix: Install the newest build that lists the GPU's architecture. `torchtriage env` names it.
    """

    outranks = (ToolkitTooOldForGpu,)


@on_stack[Part.KERNELS]
def unfit_kernels(stack: Stack) -> Iterator[Diagnosis]:
    for misfit in match_builds(stack)[0]:
        fault = _describe(stack, misfit)
        if misfit.outcome == "warns":
            yield fault.advising(*way_out(stack)[: bool(misfit.trap)]).hedged().ranked(Standing.WARNING)
        else:
            yield (fault if misfit.outcome == "fails" else replace(fault, confidence="possible")).advising(
                *way_out(stack)
            )


def _describe(stack: Stack, misfit: Misfit) -> Diagnosis:
    gpu, build, trap = misfit.gpu, misfit.builds[-1], misfit.trap
    name, card = torch_label(stack, build.cuda), the_gpu([gpu])
    kind = GpuTooOld if misfit.lack is Lack.OLDER_CODE else GpuTooNew
    if misfit.lack is Lack.MACHINE_CODE:
        slow = GpuTooNew.likely(f"{name} has only PTX for {card}")
        slow = slow.noting("the driver compiles it at first use, which can take many minutes")
        return slow if misfit.outcome == "warns" else DriverTooOld.for_ptx(name, gpu, build.cuda)
    if misfit.working:
        on_pypi = {release.on_pypi(platform_of(stack)) for release in known.releases_matching(stack.torch or "")}
        default = next((one.cuda for one in misfit.builds if one.cuda in on_pypi and stack.cuda is None), None)
        note = default and f"a plain `pip install` takes PyPI's wheel, which is for CUDA {default}"
        return kind.possibly(f"the {_which(stack, misfit)} of torch {stack.torch} cannot run on {card}").noting(note)
    if trap and misfit.lack is Lack.NEWER_NVRTC:
        return ToolkitTooOldForGpu.inside(name, card).noting(trap.why)
    if trap and trap.outcome == "warns":
        return kind.certain(f"some libraries of {name} predate {card}").noting(trap.why)
    if trap and (trap.linux_wheel or trap.outcome == "doubtful"):
        fault = kind.certain(f"{name} {'does' if trap.linux_wheel else 'may'} not work on {card}").noting(trap.why)
        return fault if stack.wanted_from in ("pypi", "wheel") else fault.hedged()
    return _without_code(stack, misfit, kind).noting(*_kernel_notes(misfit))


def _without_code(stack: Stack, misfit: Misfit, kind: type[Diagnosis]) -> Diagnosis:
    capability, card, versions = misfit.gpu.capability, the_gpu([misfit.gpu]), cuda_versions(misfit.builds)
    name, several = torch_label(stack), len(versions) > 1
    built = f"{name} was {'only ever ' * several}built for CUDA {series(versions)}"
    # An older toolkit's code for the same major runs too. Before CUDA 11, its libraries did not.
    oldest = next((cuda for cuda in toolkits.toolkit_versions() if toolkits.best_target(cuda, capability)), "")
    needed = toolkits.first_cuda(capability) if is_older(oldest, "11") else oldest
    if versions and needed and minor_of(versions[-1]) < minor_of(needed):
        return kind.certain(f"{card} needs CUDA {needed} or newer, but {built}")
    if not (several or misfit.builds[-1].archs):
        return kind.certain(f"{card} needs CUDA {toolkits.last_cuda(capability)} or older, but {built}")
    fault = _lacks(kind, torch_label(stack, misfit.builds[-1].cuda), card)
    fault = replace(fault, message=f"no build of {name} has code for {card}") if several else fault
    return fault if stack.torch_archs or stack.torch is None or is_final(stack.torch) else fault.hedged()


def _lacks(kind: type[Diagnosis], build: str, card: str) -> Diagnosis:
    return kind.certain(f"{build} {'has dropped' if kind is GpuTooOld else 'has no code for'} {card}")


def _kernel_notes(misfit: Misfit) -> Iterator[str]:
    build = misfit.builds[-1]
    if misfit.trap:
        yield misfit.trap.why
        return
    if build.archs and len(cuda_versions(misfit.builds)) < 2:
        yield f"its kernels are for {' '.join(map(str, [arch for arch in build.archs if not arch.ptx] or build.archs))}"
    if any(arch.runs_on(misfit.gpu.capability, build.cuda) for arch in build.archs):
        yield "the driver can compile its PTX, so simple operations run, but cuDNN and cuBLAS calls fail"
    if misfit.outcome == "doubtful":
        yield "it runs only if the build holds PTX"


def _which(stack: Stack, misfit: Misfit) -> str:
    """Name the builds that fail by what sets them apart from those that work."""
    versions = cuda_versions(misfit.builds)
    if not any(build.cuda in versions for build in misfit.working):
        return f"CUDA {series(versions)} build" + "s" * (len(versions) > 1)
    if len({build.torch for build in misfit.builds + misfit.working}) > 1:
        names = list(dict.fromkeys(f"{build.torch} (CUDA {build.cuda})" for build in misfit.builds))
        return f"{series(names)} build" + "s" * (len(names) > 1)
    return f"{PLATFORM_NAMES[platform_of(stack)]} build for CUDA {series(versions)}"


def unsupported_gpu(case: Case, stack: Stack | None = None) -> Diagnosis | None:
    """Return the fault if the log's stack has it."""
    fault = stack_fault(case, GpuTooNew, GpuTooOld, stack=stack)
    return fault and _cited(case, fault).noting(_arch_list_note(case)).explaining(*_VICTIMS)


def suspect_build(case: Case) -> Diagnosis | None:
    """Return the fault if some builds of the log's release have it."""
    doubt = stack_doubt(case, GpuTooNew, GpuTooOld)
    return doubt and _cited(case, doubt)


def _cited(case: Case, fault: Diagnosis) -> Diagnosis:
    return fault.citing(*sources(case, "gpus", "torch", "cuda" if case.facts.stack.cuda else "loose_cuda"))


def _arch_list_note(case: Case) -> str | None:
    """People try TORCH_CUDA_ARCH_LIST on this fault. It only ever affects what they compile."""
    setting = case.reported(r"""\b([A-Z_]{3,8}_CUDA_ARCH\w{0,8})=["']?(\d[\d.;+PTX ]{0,40})""")
    if not setting or not case.facts.stack.gpus:
        return None
    archs, capability = read_arch_list(setting[2])[0], case.facts.stack.gpus[0].capability
    note = "TORCH_CUDA_ARCH_LIST changes only extensions, not PyTorch"
    if archs and not any(arch.runs_on(capability) for arch in archs):
        note = f"building for {setting[2].strip()} is no cure: that code cannot run on {dotted(capability)}"
    return note + ("" if setting[1] == "TORCH_CUDA_ARCH_LIST" else f"; and as typed, {setting[1]} has no effect")


def _unjudged(case: Case, kind: type[Diagnosis]) -> Diagnosis:
    """Return the fault where the log does not name the build."""
    stack = running_stack(case)
    fixes = way_out(stack) if stack.gpus and not stack.vendor else [commands.env("find a build for this GPU")]
    gpus = stack.gpus or case.facts.gpu_choices
    fault = _lacks(kind, "this PyTorch build", f"the {gpus[0].name}" if gpus else "this GPU").hedged().advising(*fixes)
    first = gpus and kind is GpuTooNew and toolkits.first_cuda(gpus[0].capability)
    return fault.noting(f"CUDA {first} was the first to know that GPU" if first else None)


@on(
    "is not compatible with the current PyTorch installation",
    "PyTorch no longer supports this GPU because it is too {old:word}",
    "Minimum and Maximum cuda capability supported by this version of PyTorch is",
    "requires CUDA_VERSION >= {needed:int} {for|to work}",
    "The following list shows the CCs this version of PyTorch was built for",
)
def pytorch_complains(hit: Hit) -> Diagnosis | None:
    case, stack = hit.case, running_stack(hit.case)
    if stack.cuda and not stack.torch_archs and gpu_is_supported(case):
        return None  # the warning is known to be wrong for some pairs that work
    is_old = hit["old"] or (not hit["needed"] and any(gpu.capability <= _VOLTA for gpu in stack.gpus))
    fault = unsupported_gpu(case) or _unjudged(case, GpuTooOld if is_old else GpuTooNew)
    victims = (*_VICTIMS, GpuLacksFeature, ToolkitTooOldForGpu, GpuTooNew, GpuTooOld)
    return fault.ranked(Standing.WARNING).explaining(*victims, text=GPU_ERRORS)


@on(*UNKNOWN_TO_TORCH)
def pytorch_refuses_architecture(hit: Hit) -> Diagnosis | None:
    """The list that lacks the architecture is PyTorch's or Triton's own, so it is they that predate the GPU."""
    if (requested_capability(hit) or (0, 0)) < _TURING:
        return None
    return unsupported_gpu(hit.case) or GpuTooNew.likely(
        f"this PyTorch does not know architecture {hit['arch']}",
        "upgrade it, or name an earlier architecture of the same major version in TORCH_CUDA_ARCH_LIST",
    )


@on(
    "no kernel image is available",
    "cudaErrorNoKernelImageForDevice",
    "invalid device function",
    "CUBLAS_STATUS_ARCH_MISMATCH",
    "CUDNN_STATUS_ARCH_MISMATCH",
    "CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH",
    "device kernel image is invalid",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
    "{CUDA error:|Error} named symbol not found",
    "invalid device symbol",
    "Cuda failure 209",
    "CUDA kernel failed : {209|8|98}",
    "cuda execution failed with error {209|98|48}",
    "is for sm80-sm100, but was built for",
)
def no_code_for_gpu(hit: Hit) -> Diagnosis | None:
    case = hit.case
    if case.facts.stack.vendor == "rocm" or "HIP error" in hit.message:
        return Unrecognized.undecided(
            "this ROCm build has no code for the GPU",
            "install a build for its `gfx` target (`rocminfo` names it), or pass it off as a supported one of its "
            "generation: `HSA_OVERRIDE_GFX_VERSION=10.3.0` for RDNA 2, `11.0.0` for RDNA 3",
        )
    if fault := unsupported_gpu(case):
        return fault
    name = extension_in(hit) or (
        "bitsandbytes" if re.search(r"at line \d+ in file \S*csrc.ops\.cu", hit.message) else None
    )
    own_kernel = re.search(r"/csrc/(?!autograd|jit)|_(?:cuda|kernel)\.cu", hit.message) and "/aten/" not in hit.message
    if name or own_kernel or re.search(_EXTENSION_ERROR, hit.message, re.I) or hit.within(_EXTENSION_CALL, 1):
        return ExtensionWrongArch.in_log(hit, name)
    supported, named = gpu_is_supported(case), case.mentions(EXTENSIONS)
    if supported and (named or case.facts.stack.cuda):
        return ExtensionWrongArch.in_log(hit, named[0] if named else None)
    if doubt := suspect_build(case):
        return doubt.noting("this error shows that it is such a build")
    # With no build to compare, the card's age decides: builds only ever lack the oldest and the newest.
    gpus = [gpu for gpu in case.facts.stack.gpus or case.facts.gpu_choices if gpu.capability not in (_VOLTA, _TURING)]
    kinds = {GpuTooOld if gpu.capability < _VOLTA else GpuTooNew for gpu in gpus}
    if supported or len(kinds) != 1:
        doubted = (
            "although the stated PyTorch supports it" if supported else "and the log does not say which GPU or build"
        )
        return Unrecognized.undecided(
            f"some code was not compiled for this GPU, {doubted}",
            commands.env("compare the GPU with PyTorch and every extension"),
            GpuTooNew.perhaps(),
            GpuTooOld.possibly("the build may have dropped the GPU"),
            ExtensionWrongArch.perhaps(),
        )
    if named:
        return ExtensionWrongArch.in_log(hit, named[0])
    return _unjudged(case, kinds.pop()).citing(*sources(case, "gpus")).or_else(ExtensionWrongArch.perhaps())


def cufft_on_ada(hit: Hit) -> Diagnosis | None:
    """The cuFFT of CUDA 11.6 and 11.7 fails there, and PyPI's torch 1.13 and 2.0 come with it."""
    stack = running_stack(hit.case)
    may_have_it = within(stack.cuda, "11.6-11.7") if stack.cuda else hit.case.torch_before("2.1") is not False
    if not (
        may_have_it and "CUFFT_INTERNAL_ERROR" in hit.message and any(gpu.capability == _ADA for gpu in stack.gpus)
    ):
        return None
    message = f"cuFFT works on {the_gpu(stack.gpus)} only in builds for CUDA 11.8 or newer"
    return GpuTooNew.likely(message, *way_out(replace(stack, cuda=stack.cuda or "11.7")))


def cuda_9_on_turing(hit: Hit) -> Diagnosis | None:
    """Only CUDA 9 builds fail there at start-up or in any matrix product, whichever toolkit is beside them."""
    stack = running_stack(hit.case)
    is_turing = any(gpu.capability == _TURING for gpu in stack.gpus)
    at_start = "THCGeneral" in hit.message and "invalid argument" in hit.message
    in_cublas = "THCBlas" in hit.message and "failed to execute" in hit.message and not (stack.torch or stack.cuda)
    if not (is_turing and (at_start or in_cublas)):
        return None
    fault = unsupported_gpu(hit.case, replace(stack, cuda="9.0"))
    return fault and fault.hedged().noting("the wheel's own CUDA counts, not the system's toolkit")
