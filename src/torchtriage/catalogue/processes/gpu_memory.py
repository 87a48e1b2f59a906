"""Running out of GPU memory."""

import re
from dataclasses import astuple, dataclass

from torchtriage.catalogue.processes.host_memory import HostOutOfMemory
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.report import Fix
from torchtriage.strings import GIB, MIB, format_bytes

_AMOUNT = r"(\d{1,12}(?:\.\d{1,4})?)\s{0,3}(bytes|[KMGT]i?B)"
_UNITS = {"b": 1, "k": 1 << 10, "m": MIB, "g": GIB, "t": 1 << 40}
_CONTEXT = 2 * GIB  # the most that a CUDA context, its libraries and a desktop plausibly take
# Shares of the GPU. With less than these, ending the other processes or changing the allocator gains too little.
_HELD_BY_OTHERS, _FRAGMENTED = 0.3, 0.15
_UNUSABLE = 0.05  # the driver calls this share free, although a request of its size may fail
_NEARLY_FULL = 0.85  # of a GPU in `nvidia-smi`: what is left holds little more than another context
_TOO_LARGE = "the job needs more GPU memory than is free"
_SHRINK = "lower the batch or input size, use mixed precision or checkpointing, and evaluate under `torch.no_grad()`"
_SETTINGS = (
    (
        r"vllm/|KV cache|cache blocks",
        "lower `max_model_len` or `max_num_seqs`, adjust `gpu_memory_utilization`, or quantize",
    ),
    (
        r"(?i)comfyui|webui|fooocus",
        "lower the resolution or the batch size, use a smaller model, or start with `--lowvram`",
    ),
    (r"ultralytics/|yolov\d", "lower the batch size (`batch`) or `imgsz`, or use a smaller model"),
    (
        r"transformers/trainer",
        "lower the batch size (`per_device_train_batch_size`, with more `gradient_accumulation_steps`) or the sequence "
        "length; or use `gradient_checkpointing`, bf16, LoRA on a quantized model, or ZeRO-3 with offloading",
    ),
    (
        r":from_pretrained",
        "load a smaller or a quantized model, in half precision, or spread it with `device_map='auto'`",
    ),
)
_SAYS_FULL = r"""(?xi)
      (?:out\ of|insufficient|not\ enough)\ (?:free\ )?(?:VRAM|(?:GPU|CUDA|video|device)\ (?:memory|RAM)) | CUDA\ OOM
    | (?:out\ of|not\ enough)\ memory.{0,80}(?:prefill|batch|KV\ cache|mem-fraction) | PI_ERROR_OUT_OF_RESOURCES
"""
_SERVERS = r"(?i)vllm|sglang|comfyui|webui|fooocus|gradio"
_RAISE_THE_CAP = "raise the share in `torch.cuda.set_per_process_memory_fraction`, or remove that call"
_WHO_HOLDS_IT = Fix("see what else is on the GPU", "nvidia-smi")
_OTHERS_ON_THE_GPU = (
    r"\b(?:another|other|someone else's|colleague's|second|previous|zombie) (?:\w{1,12} )?"
    r"(?:process|job|user|program|notebook|training|instance)|shared (?:server|gpu|machine)|occupied|被占"
)


class GpuOutOfMemory(Diagnosis, id="gpu-out-of-memory"):
    """The job does not fit in the GPU's memory.

    Weights, optimizer state and activations together exceed the card. cuBLAS and cuDNN report the same shortage in
    their own words.
    Fix: Lower the batch or input size, use mixed precision or activation checkpointing, and evaluate under
    `torch.no_grad()`.
    """

    @classmethod
    def in_library(cls, library: str) -> "GpuOutOfMemory":
        """Return the diagnosis for cuBLAS or cuDNN, which give no figures."""
        return cls.likely(f"{library} found no GPU memory for its workspace", _SHRINK, _WHO_HOLDS_IT)


class GpuMemoryHeldElsewhere(Diagnosis, id="gpu-memory-held-elsewhere"):
    """Other processes occupy the GPU.

    This process holds only a small part of the memory that is in use. The rest belongs to another job, a notebook, or
    what is left of an earlier run.
    Fix: Find the owner with `nvidia-smi`, or choose a free GPU.
    """

    @classmethod
    def in_library(cls, library: str) -> "GpuMemoryHeldElsewhere":
        """Return the diagnosis for cuBLAS or cuDNN, on a GPU that is `crowded`."""
        return cls.likely(f"other processes left {library} no GPU memory", _WHO_HOLDS_IT)


class GpuMemoryFragmented(Diagnosis, id="gpu-memory-fragmented"):
    """The free memory is in pieces that are too small.

    PyTorch has reserved much more than it uses, but no single block fits the request. Inputs of varying size bring this
    about.
    Fix: Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` (before 2.1, `max_split_size_mb:128`).
    """


@dataclass(frozen=True)
class _Figures:
    """In bytes."""

    request: float
    total: float
    free: float
    allocated: float
    idle: float
    """Reserved by PyTorch, and not allocated."""
    own: float
    allowed: float
    """The cap that `set_per_process_memory_fraction` has set, or else the total."""


def _figures(message: str) -> _Figures | None:
    def amount(pattern: str) -> float | None:
        found = re.search(pattern.replace(" ", r"\s{0,3}").replace("N", _AMOUNT), message, re.I)
        number, unit = [group for group in found.groups() if group] if found else (None, "")
        return float(number) * _UNITS[unit[0].lower()] if number else None

    request = amount("tried to allocate N")
    total = amount("N total capacity|total capaci?ty of N")
    free = amount("N free|of which N is free")
    allocated = amount("N already allocated|N is allocated by PyTorch")
    if request is None or total is None or free is None or allocated is None:
        return None
    reserved = amount("N reserved i.? total")
    idle = reserved - allocated if reserved is not None else amount("N cached|N is reserved by PyTorch") or 0.0
    own = amount("this process has N") or allocated + idle
    return _Figures(request, total, free, allocated, idle, own, amount("N allowed") or total)


@on(
    "{CUDA|HIP|XPU} out of memory",
    "out of memory. Tried to allocate",
    "OutOfMemoryError: Allocation on device",
    LinePattern("Allocation on device", r"\bAllocation on device\W{0,4}$"),
    "would exceed allowed memory",
    "MPS backend out of memory",
    "No available memory for the cache blocks",
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED{...80}CUDACachingAllocator",
)
def allocator(hit: Hit) -> Diagnosis:
    figures = _figures(hit.message)
    # cudaMallocAsync always states a limit. Where none was set, it has eleven digits.
    if re.search(r"memory fraction\)\s{1,40}: \d{1,3}\.\d\d [MG]iB", hit.message):
        return GpuOutOfMemory.likely("the job needs more GPU memory than it allows itself", _RAISE_THE_CAP, _SHRINK)
    if figures is None:
        return GpuOutOfMemory.likely(_TOO_LARGE, _how_to_shrink(hit), _fit(hit, None))
    request, total, free, allocated, idle, own, allowed = astuple(figures)
    others = total - free - own
    sizes = f"{format_bytes(request)} more was asked of a {format_bytes(total)} GPU with {format_bytes(free)} free"
    if allowed < allocated + idle + request and request < free:
        return GpuOutOfMemory.certain(
            f"the process has capped itself at {format_bytes(allowed)}: {sizes}",
            _RAISE_THE_CAP,
            f"or {_SHRINK}",
        )
    would_fit = allocated + request < total
    if would_fit and others > max(_CONTEXT, _HELD_BY_OTHERS * total) and free < request + _UNUSABLE * total:
        return GpuMemoryHeldElsewhere.certain(
            f"other processes hold about {format_bytes(others)} of the GPU; this one has {format_bytes(own)}",
            _WHO_HOLDS_IT,
            "end them or choose a free GPU; if they are this job's own ranks, call `torch.cuda.set_device` in each",
        ).noting(sizes)
    if would_fit and idle + free >= request and idle > max(GIB / 2, _FRAGMENTED * total):
        setting = "max_split_size_mb:128" if "max_split" in hit.message else "expandable_segments:True"
        return GpuMemoryFragmented.likely(
            f"PyTorch holds {format_bytes(idle)} that it is not using, but in no piece of {format_bytes(request)}",
            Fix("change how the allocator splits memory", f"export PYTORCH_CUDA_ALLOC_CONF={setting}")
            if not hit.case.torch_before("1.10")
            else "keep input sizes constant, or lower the batch size",
        ).noting(sizes)
    advice = (
        "no GPU setting helps: make that one tensor smaller, or compute it in chunks"
        if request > total
        else _how_to_shrink(hit)
    )
    return GpuOutOfMemory.certain(f"the job needs more than the GPU has: {sizes}", advice, _fit(hit, total)).noting(
        f"this process's tensors take {format_bytes(allocated)}; only {format_bytes(idle)} is lost to fragmentation"
    )


@on(
    "No executable batch size found, reached zero",
    "Some modules are dispatched on the CPU or the disk",
    "You are trying to offload the whole model to the disk",
    "We need an `offload_dir` to dispatch this model",
    "had weights offloaded to the disk. Please provide",
    "will be offloaded to disk, please pass along",
    "is larger than the {maximum number of tokens that can be stored in KV cache|available KV cache memory}",
    "Not enough memory for the {cache|sizing probe}:",
    "Not enough memory, use lower resolution",
    "This error means you ran out of memory on your GPU",
    "not enough GPU video memory available",
    "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    "Triton Error [CUDA]: out of memory",
    "Error out of memory at line {n:int} in file",
    "CUDA failed with error out of memory",
    "kIOGPUCommandBufferCallbackErrorOutOfMemory",
    "RuntimeError: Invalid buffer size:",
)
def reworded(hit: Hit) -> Diagnosis:
    """Libraries catch the allocator's error, or foresee it."""
    if "executable batch size" in hit.message:
        return GpuOutOfMemory.certain(
            "`auto_find_batch_size` ran out of GPU memory with every batch size, down to one",
            "shorten the sequences, turn on gradient checkpointing, or quantize the model",
            "turn `auto_find_batch_size` off to see the first error and its figures",
        )
    if re.search("dispatch|offload", hit.message):
        return GpuOutOfMemory.likely(
            "the model's weights do not fit in the free GPU memory, and the rest may not be offloaded",
            "use a smaller model or 4-bit quantization, or allow offloading (`llm_int8_enable_fp32_cpu_offload=True`)",
            _WHO_HOLDS_IT,
        )
    return GpuOutOfMemory.likely(_TOO_LARGE, _how_to_shrink(hit))


@on("Cannot copy out of meta tensor")
def offloaded_and_moved(hit: Hit) -> Diagnosis | None:
    """`device_map="auto"` leaves on the meta device what does not fit."""
    if not (said := hit.case.said("because they were offloaded to the")):
        return None
    return reworded(said).citing(said.evidence())


@on("ran out of memory, skipping batch", in_long_logs=False)
def skipped_batch(hit: Hit) -> Diagnosis:
    return reworded(hit).ranked(Standing.WARNING)


@on_unknown
def said_to_be_full(hit: Hit) -> Diagnosis | None:
    text = hit.error.opening if hit.error else ""
    if re.search(r"(?i)GPUs? (?:may be|is|are) occupied|GPU memory was not properly cleaned up", text):
        return exclusive_mode(hit)
    return reworded(hit).ranked(Standing.WEAK) if re.search(_SAYS_FULL, text) else None


def _fit(hit: Hit, total: float | None) -> Fix | None:
    """Return the `fit` command for a job on CUDA. A server waits for requests, so there is nothing to trace."""
    if "CUDA out of memory" not in hit.message or hit.within(_SERVERS) or hit.case.mentions(_SERVERS):
        return None
    return commands.fit(hit, total and total / GIB)


def _how_to_shrink(hit: Hit) -> str:
    """Return advice in the settings of the program that failed."""
    named = (advice for pattern, advice in _SETTINGS if hit.within(pattern) or re.search(pattern, hit.message))
    return next(named, _SHRINK)


@on(
    "CUDA error: out of memory",
    "cuda runtime error (2) : out of memory",
    "cudaErrorMemoryAllocation",
    "Cuda failure {2 |}'out of memory'",
    "CUDA driver error: out of memory",
    "error=2 : out of memory",
)
def driver_allocation(hit: Hit) -> Diagnosis:
    """The driver's own error has no figures. From 1.0 on it means that not even a context would fit."""
    if hit.within(r"\.pin_memory\(", 1):
        return HostOutOfMemory.likely("no more RAM can be pinned for the GPU", "turn `pin_memory` off, or offload less")
    at_start = hit.within(r"_lazy_(?:init|new)|set_device|mem_get_info|serialization\.py", 3) or crowded(hit)
    held = GpuMemoryHeldElsewhere.likely("the GPU was already full when this process came to use it", _WHO_HOLDS_IT)
    too_large = GpuOutOfMemory.likely(_TOO_LARGE, _SHRINK)
    if hit.within(r"serialization\.py", 6):
        held = held.advising("`torch.load` puts tensors on the GPU that saved them: pass `map_location='cpu'`")
    if at_start:
        return held.or_else(too_large.possibly("the job itself may be too large"))
    return too_large.or_else(held.possibly("other processes may fill the GPU", _WHO_HOLDS_IT))


def crowded(hit: Hit) -> bool:
    """Return whether a report, or an `nvidia-smi` table, shows others on the GPU."""
    row = hit.case.logged(r"(\d{1,6})MiB / +(\d{1,6})MiB")
    return bool(hit.case.reported(_OTHERS_ON_THE_GPU) or (row and int(row[1]) > _NEARLY_FULL * int(row[2])))


@on(
    "CUDA-capable device{s are|(s) is/are| is/are} busy or unavailable",
    "on startup is less than desired GPU memory utilization",
)
def exclusive_mode(hit: Hit) -> Diagnosis:
    return GpuMemoryHeldElsewhere.likely("another process occupies the GPU", _WHO_HOLDS_IT).ranked(Standing.WEAK)
