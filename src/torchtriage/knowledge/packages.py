"""The packages that hold GPU code of their own. Names are patterns, in which `-` also stands for `_`."""

import re

# Compiled against torch, and of no use without a GPU.
_GPU_ONLY_EXTENSIONS = (
    "flash-attn", "xformers", "bitsandbytes", r"\bapex", "transformer-engine", "deepspeed", "vllm", "mamba-ssm",
    "causal-conv1d", "spconv",
)  # fmt: skip
# Compiled against torch, but with code for the CPU too, or known only by a folder's or a kernel's name.
_OTHER_EXTENSIONS = (
    "flash-attention", "mmcv", "mmdet3?d?/ops", "cumm", "detectron2", "pytorch3d", "maskrcnn-benchmark", "tinycudann",
    "torch-(?:scatter|sparse|cluster|spline-conv|points-kernels)", "pyg-lib", "minkowskiengine", "selective-scan",
    "sageattention", "sageattn", "flashinfer", "exllama", "auto-gptq", r"\bawq", "diff-gaussian-rasterization",
    "simple-knn", "gsplat", "nvdiffrast", "kaolin", "pointnet2", "pointops", "natten", r"\bdgl\b", "groundingdino",
    "multiscaledeformableattention", "nunchaku", "sgl-kernel", "torchsparse", "dcn-?v[23]", "roi-?(?:align|pool|crop)",
    "deform-conv", "correlation-(?:package|cuda)", "chamfer", "warp-?ctc", "inplace-abn",
)  # fmt: skip
# These reach the GPU without torch.
_CUDA_LIBRARIES = ("triton", "cupy", "pycuda", "tensorrt", "pynvml", "cuda", "cudf", "cuml")


def _any_of(*names: str) -> str:
    return f"(?i:{'|'.join(names).replace('-', '[-_]')})"


EXTENSIONS = _any_of(*_GPU_ONLY_EXTENSIONS, *_OTHER_EXTENSIONS)
"""A pattern for the name of a compiled extension, which has to follow torch when that changes."""
BUILD_SUFFIX = r"(?:-full|-cu\d{3})?"
"""What a distribution may add to that name, as `mmcv-full` and `spconv-cu118` do."""


def is_extension(distribution: str) -> bool:
    """Return whether the distribution is compiled against torch."""
    return re.fullmatch(EXTENSIONS + BUILD_SUFFIX, distribution) is not None


def is_compiled(module: str) -> bool:
    """Return whether a module's name, such as `detectron2._C` or `quant_cuda`, is that of a binary."""
    last = r"_C|_ext|csrc|(?:cpp|cuda)_\w{1,40}|\w{1,60}_(?:cuda|ext|cpp|kernels?|C)|MultiScaleDeformableAttention"
    return re.fullmatch(f"{last}|_{EXTENSIONS}", module.rpartition(".")[2]) is not None


def needs_a_gpu(module: str) -> bool:
    """Return whether a top-level module, such as `triton` or `flash_attn_2_cuda`, works only with a real GPU."""
    return re.fullmatch(_any_of(*_GPU_ONLY_EXTENSIONS, *_CUDA_LIBRARIES) + r"(?:x|_\w+)?", module) is not None
