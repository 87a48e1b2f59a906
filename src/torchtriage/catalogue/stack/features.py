"""Hardware features that earlier GPUs lack."""

import re

from torchtriage.catalogue.stack.evidence import sources
from torchtriage.engine.case import Case, Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.knowledge.versions import dotted
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.stack.names import the_gpu

AMPERE = (8, 0)
_FEATURES = (
    (r"fp8|e4m3|e5m2|_scaled_mm|sm_89|8\.9", "fp8", (8, 9), "use an 8-bit integer or 16-bit format"),
    (r"bf(?:loat)?16|16BF|cutlassF", "bfloat16", AMPERE, "use float16 (`half`) or float32"),
    (r"tf32", "TF32", AMPERE, "turn `tf32` off"),
    (r"flash", "FlashAttention", AMPERE, "use PyTorch's own attention (`attn_implementation='sdpa'`)"),
    (r"triton", "Triton, and so `torch.compile`,", (7, 0), "run without `torch.compile`"),
)
_NEEDS_A_NEWER_GPU = r"""(?xi)
      (?:only\ support\w*|requires?|needs?)\ (?:\w+\ ){0,4}(?:sm_?\d\d|ampere|hopper|ada\b|turing|compute\ capability)
    | unsupported\ (?:CUDA|GPU)\ architecture:\ sm_?[5-7]\d\b | hipBLASLt\ on\ an?\ unsupported | aspect\ fp64\ is\ not
"""
_HEADLINE = 400  # characters; past them, a message lists kernels and dtypes that were not asked for


class GpuLacksFeature(Diagnosis, id="gpu-lacks-feature"):
    """The code needs a hardware feature that this GPU lacks.

    bfloat16, TF32 and FlashAttention 2 start with Ampere (8.0), fp8 with Ada (8.9), and Triton, on which
    `torch.compile` relies, with Volta (7.0). No installation adds them to an earlier card.
    Fix: Use float16 or float32, PyTorch's own attention, or eager mode; or move to a newer GPU.
    """

    @classmethod
    def named_in(cls, text: str, case: Case) -> Diagnosis:
        gpus = case.facts.stack.gpus
        for pattern, feature, needed, advice in _FEATURES:
            if re.search(pattern, text[:_HEADLINE], re.I):
                message = f"{feature} needs compute capability {dotted(needed)} or more, which {the_gpu(gpus)} lacks"
                if gpus and gpus[0].capability >= needed:
                    message = f"this use of {feature.partition(',')[0]} needs a newer GPU than {the_gpu(gpus)}"
                return cls.certain(message, advice).citing(*sources(case, "gpus"))
        advice = "choose another kernel, such as another attention backend, or another dtype"
        if "shared memory" in text:
            advice = "lower the kernel's block sizes or `num_stages`, or choose another kernel"
        return cls.certain(f"this kernel needs more than {the_gpu(gpus)} offers", advice)


@on(
    "requires .target sm_{needed:int} or higher",
    "Current CUDA Device does not support bfloat16",
    "Bfloat16 is only supported on GPUs with compute capability",
    "bf16 is only supported on A100",
    "does not support bfloat16 compilation",
    "tf32 requires Ampere",
    "Type {bf16|fp16} is not supported.",
    "only supports Ampere GPUs or newer",
    "FlashAttention {backward for head dim|is only supported on CUDA 11}{...60}requires A100",
    "Expected is_sm{80|8x|90} {...60}to be true, but got false",
    "Flash attention only supports gpu architectures in the range",
    "too old to be supported by the triton GPU compiler",
    "Triton only supports devices of CUDA Capability",
    "not supported in this architecture",
    "fp8e4nv data type is not supported on CUDA arch",
    "is only supported on CUDA devices with compute capability",
    "is not supported for the current GPU. Minimum capability",
    "Device compute capability 8.9 or higher required",
    "only supported on GPUs with compute capability",
    "out of resource: shared memory, Required",
    "requires Ampere or later GPU",
    "Your GPU does not support Int8 Matmul",
    "Unsupported conversion from bf16 to",
    "Unexpected mma -> mma layout conversion",
    "do not support efficient {float16|bfloat16|int8_float16} computation",
    "Unsupported conversion from f16 to f16",
    "FlashAttention {is not|not} supported on {Turing|Volta}",
)
def lacks_feature(hit: Hit) -> Diagnosis:
    return GpuLacksFeature.named_in(hit.message, hit.case)


@on("CUBLAS_STATUS_NOT_SUPPORTED when calling {...300}CUDA_R_16BF", "cutlassF: no kernel found to launch")
def no_bfloat16_kernel(hit: Hit) -> Diagnosis | None:
    return None if any(gpu.capability >= AMPERE for gpu in hit.case.facts.stack.gpus) else lacks_feature(hit)


@on_unknown
def said_to_be_unsupported(hit: Hit) -> Diagnosis | None:
    """Kernel libraries name the oldest GPU that they take."""
    refuses = hit.error and re.search(_NEEDS_A_NEWER_GPU, hit.error.opening)
    return lacks_feature(hit).hedged().ranked(Standing.WEAK) if refuses else None


@on("cublasLt ran into an error")
def int8_matmul_refused(hit: Hit) -> Diagnosis:
    return GpuLacksFeature.likely(
        "this bitsandbytes has no 8-bit matrix product for the GPU: it needs Turing (7.5); old releases lack Hopper",
        "upgrade bitsandbytes, or load the model in 4 or 16 bits",
    ).ranked(Standing.WEAK)


@on("Your setup doesn't support bf16", "bf16 mixed precision requires")
def trainer_refuses_bfloat16(hit: Hit) -> Diagnosis | None:
    return None if hit.case.facts.stack.cuda == "cpu" else lacks_feature(hit)


@on("requires device with capability > (")
def xformers_needs_newer_gpu(hit: Hit) -> Diagnosis | None:
    has_no_kernels = hit.case.said("wasn't build with CUDA support", "can't load C++/CUDA ext")
    return None if has_no_kernels else lacks_feature(hit)


@on("IndexError: map::at", "PassManager::run failed")
def triton_lacks_a_lowering(hit: Hit) -> Diagnosis | None:
    gpus = hit.case.facts.stack.gpus
    in_triton = hit.within(r"triton/", 2) or "PassManager" in hit.message
    if not (in_triton and gpus and gpus[0].capability < AMPERE):
        return None
    message = f"Triton cannot compile this kernel for the {gpus[0].name}, which is older than Ampere"
    diagnosis = GpuLacksFeature.likely(
        message,
        "use float16 and not bfloat16, and disable `torch.compile` or choose a backend without Triton",
        "or go back to Triton 3.2 with torch 2.6, the last to support such GPUs",
    )
    return diagnosis.citing(*sources(hit.case, "gpus"))
