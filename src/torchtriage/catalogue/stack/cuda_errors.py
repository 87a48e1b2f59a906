"""cuBLAS, cuDNN and the CUDA runtime report many faults in the same few words. The other facts decide."""

import re

from torchtriage.catalogue.devices.placement import DeviceMismatch
from torchtriage.catalogue.processes.gpu_memory import GpuMemoryHeldElsewhere, GpuOutOfMemory, crowded
from torchtriage.catalogue.stack.architecture import (
    GpuTooNew,
    cuda_9_on_turing,
    cufft_on_ada,
    suspect_build,
    unsupported_gpu,
)
from torchtriage.catalogue.stack.driver import outdated_driver
from torchtriage.catalogue.stack.evidence import gpu_is_supported
from torchtriage.catalogue.stack.features import AMPERE, GpuLacksFeature
from torchtriage.catalogue.stack.hardware import GpuHardwareFault
from torchtriage.catalogue.stack.libraries import CudaLibraryConflict
from torchtriage.catalogue.values.indices import EmbeddingIndexOutOfRange, IndexOutOfBounds
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized

_SMALLER_WORKS = (
    r"(?:reduc|lower|decreas|small|halv)\w{0,4} (?:\w{1,8} ){0,2}(?:batch|resolution|image size"
    r"|input)[^.\n]{0,60}(?:work|fine|ok|goes away|runs|helps)"
    r"|(?:increas|rais|larger|bigger|large|big)\w{0,3} (?:\w{1,8} ){0,2}(?:batch|resolution|image|input)"
    r"|batch[ _]?size[^.\n]{0,16}\d[^.\n]{0,20}(?:works|is fine|is ok|runs)"
    r"|memory (?:\w{1,8} ){0,3}(?:full|maxed|limit|climbs|fills|99|100%)|显存"
)
_CHECK_STACK = commands.env("compare the GPU with the build")


@on(
    "CUBLAS_STATUS_{status:word}",
    "CUDNN_STATUS_{status:word}",
    "CUSOLVER_STATUS_{status:word}",
    "cuFFT error: CUFFT_{status:word}",
    "CUSPARSE_STATUS_{status:word}",
    "cublas runtime error",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "was unable to find an engine to execute this computation",
    "no valid convolution algorithms available in CuDNN",
)
def library_status(hit: Hit) -> Diagnosis | None:
    status = hit["status"].upper()
    if hit.is_warning or status == "SUCCESS" or "ARCH_MISMATCH" in status:
        return None
    fault = unsupported_gpu(hit.case) or outdated_driver(hit.case) or cufft_on_ada(hit) or cuda_9_on_turing(hit)
    return fault or _without_a_stack_fault(hit, status).ranked(Standing.WEAK)


def _without_a_stack_fault(hit: Hit, status: str) -> Diagnosis:
    case = hit.case
    named = re.search("(?i)cu(blas|dnn|solver|fft|sparse)", hit.message)
    library = f"cu{named[1].upper()}" if named else "cuDNN"  # only its messages on algorithms and engines lack the name
    memory = GpuOutOfMemory.in_library(library)
    bad_id = EmbeddingIndexOutOfRange.noticed_by(library, hit)
    before_ampere = any(gpu.capability < AMPERE for gpu in case.facts.stack.gpus)
    if "NOT_SUPPORTED" in status and before_ampere and case.mentions("bf16|bfloat16"):
        return GpuLacksFeature.named_in("bfloat16", case)
    if library == "cuBLAS" and case.said("longer than the specified maximum"):
        return bad_id
    if crowded(hit):
        return GpuMemoryHeldElsewhere.in_library(library)
    if case.reported(_SMALLER_WORKS):
        return memory
    if (doubt := suspect_build(case)) and "ALLOC" not in status:
        return doubt.or_else(memory.possibly("if the build is another, memory may have run out"))
    if case.reported("LD_LIBRARY_PATH") and re.search("engine|NOT_INITIALIZED|INVALID_VALUE", hit.message):
        return CudaLibraryConflict.of(library).hedged()
    if re.search("ALLOC_FAILED|valid cuDNN algorithm|no valid convolution|resource allocation", hit.message):
        return memory.or_else(bad_id.possibly("an earlier kernel assertion, not shown here, has the same effect"))
    cleared = gpu_is_supported(case)
    return Unrecognized.undecided(
        f"{library} failed{f' with {status}' if status else ''}, which has several causes",
        commands.locate(hit) if cleared else _CHECK_STACK,
        *([] if cleared else [GpuTooNew.perhaps()]),
        memory.possibly("the GPU's memory may be full"),
        IndexOutOfBounds.possibly("an earlier kernel may have failed on a bad index, label or token"),
    )


@on(
    "cuda runtime error (11) : invalid argument",
    "error=11 : invalid argument",
    "CUDA error: {invalid argument|unknown error|an illegal instruction|misaligned address|unspecified launch failure}",
    "cuda runtime error ({4|30|38|77|700|719|999}) : {unspecified|unknown}",
    "unhandled cuda error",
)
def vague_error(hit: Hit) -> Diagnosis:
    fault = unsupported_gpu(hit.case) or outdated_driver(hit.case) or cuda_9_on_turing(hit)
    return fault or Unrecognized.undecided(
        "CUDA reported an error that does not name its cause",
        _CHECK_STACK,
        GpuTooNew.perhaps(),
        GpuHardwareFault.possibly("if it comes at random, look for Xid lines in `dmesg`"),
    )


@on("an illegal memory access was encountered", "Memory access fault by GPU node")
def illegal_access(hit: Hit) -> Diagnosis:
    fault = unsupported_gpu(hit.case) or outdated_driver(hit.case)
    return fault or Unrecognized.undecided(
        "a kernel read or wrote outside its memory",
        commands.locate(hit),
        IndexOutOfBounds.possibly("an index may be out of range in a kernel that does not check"),
        DeviceMismatch.possibly("an extension may have been given a tensor from another device"),
    )
