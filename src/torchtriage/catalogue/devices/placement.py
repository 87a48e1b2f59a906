"""Tensors on the wrong device."""

import re

from torchtriage.catalogue.code.mistakes import SwallowedException
from torchtriage.catalogue.devices.dtypes import contrast_in, dtypes_in, wrong_dtype
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.model.diagnosis import Diagnosis, Standing

DIFFERENT_DEVICES = (
    "Expected all tensors to be on",
    "but found at least two devices",
    "Expected object of {backend|device type} {...8} but got {backend|device type}",
    "Expected tensor to have {CPU|CUDA} {Backend|DeviceType}, but got tensor with",
    "is on CPU, but expected {it|them} to be on GPU",
    "to have the same device as tensor for argument",
    "arguments are located on different GPUs",
    "tensors are on different GPUs",
    "all tensors must be on devices[0]",
    "indices should be either on cpu or on the same device as the indexed tensor",
    "Input and {hidden|parameter} tensors are not at the same device",
    "Input, output and indices must be on the current device",
    "expected both inputs to be on same device",
    "expected input and grid to be on same device",
    "device type for generator but found",
    "Placeholder storage has not been allocated on MPS device",
    "Placeholder tensor is empty!",
    "is not on the expected device",
    "Tensors must be CUDA and dense",
    "CPU Scalar support for {self|tensor1} argument is not supported",
    "No backend type associated with device type cpu",
    "must be a CUDA tensor",
    "Pointer argument (at {n:int}) cannot be accessed from Triton (cpu tensor?)",
    "Broadcast function not implemented for CPU tensors",
    "Gather function not implemented for CPU tensors",
    "Expected all input tensors to be CUDA tensors",
    "params and state_steps must be CUDA",
    "SyncBatchNorm expected input tensor to be on GPU",
    "device_ids and output_device arguments only work with",
    "Attempted to set the storage of a tensor on device",
    "attempting to assign a gradient with device type",
    "returned an invalid gradient at index {n:int} - expected device",
    "Expected {u|x|X}.is_cuda() to be true, but got false",
    "{should|must|to} be on the same device",
    "expected CPU tensor (got CUDA tensor)",
    "expected CUDA tensor (got CPU tensor)",
    "Cannot generate a cpu tensor from a generator of type cuda",
    "to a graph on device {cpu|cuda}",
    "Encountered different devices in metric calculation",
    "precision on a different device than the one you're training on",
)
_DEVICE = re.compile(r"(?<![\w/.-])(?:cuda|cpu|mps|meta|xpu|xla)(?::\d{1,3})?(?![\w/-])")
_TENSOR_TYPE = re.compile(r"torch\.(cuda\.|)\w{1,12}Tensor|(CUDA|CPU|MPS)\w{1,12}(?:Type|Tensor)")
_MESSAGE_START = 600  # characters. What follows is general advice, or a list of overloads


class DeviceMismatch(Diagnosis, id="device-mismatch"):
    """One operation got tensors from different devices.

    `tensor.to(device)` returns a copy and leaves the tensor where it was. `module.to(device)` moves only registered
    parameters, buffers and submodules. New tensors start on the CPU.
    Fix: Assign the result of `.to()`, create tensors with `device=x.device`, and use `register_buffer` and
    `nn.ModuleList`.
    """

    setting = (
        "keep the model and its inputs on one device: no offloading or `device_map='auto'`, and one GPU in "
        "`CUDA_VISIBLE_DEVICES`"
    )


class GpuTensorOnHost(Diagnosis, id="gpu-tensor-on-host"):
    """A GPU tensor was given to something that reads host memory.

    NumPy, memory pinning and the lengths of packed sequences work on CPU tensors only.
    Fix: Call `.cpu()` first. Keep datasets on the CPU when the loader pins memory.
    """

    setting = "give it CPU tensors, or look for a version made for this PyTorch"


FIXED_DEVICE = DeviceMismatch.possibly("`forward` may send a tensor to a fixed device")


def devices_in(message: str) -> list[str]:
    """Return the devices that a message names. A bare type gives way to the same with an index."""
    named = dict.fromkeys(_DEVICE.findall(message[:_MESSAGE_START].lower()))
    return [device for device in named if not any(other.startswith(f"{device}:") for other in named)]


def where_each_is(hit: Hit) -> str:
    """Return the end of a message, which names both devices if the error does."""
    devices = devices_in(hit.message)
    return f": one is on {devices[0]}, another on {devices[1]}" if len(devices) > 1 else ""


def _mismatch(hit: Hit, ending: str = "") -> Diagnosis:
    advice = "move both to one device: assign the result of `.to(device)`, and create tensors with `device=x.device`"
    if "generator" in hit.message:
        advice = "make the generator on the device of the tensors: `torch.Generator(device=x.device)`"
    if "Placeholder" in hit.message:
        ending = ": one of them is not on the MPS device"
    elif sum(device.startswith("cuda:") for device in devices_in(hit.message)) > 1:
        advice += (
            "; with several processes, each uses only the GPU of its local rank, and DDP is safer than DataParallel"
        )
    if hit.within(r"torch/optim/"):
        advice = "move the model to its device before you build the optimizer and load its state"
    trial = commands.reproduce(hit, "name the tensor and where it was made")
    return DeviceMismatch.certain(
        f"tensors on different devices meet in one operation{ending or where_each_is(hit)}",
        advice,
        trial or commands.check(hit, "look for the cause"),
    ).at(*hit.case.code_faults(DeviceMismatch, SwallowedException)[:1])


@on(*DIFFERENT_DEVICES, "module must have its parameters and buffers on device")
def different_devices(hit: Hit) -> Diagnosis:
    if "meta" in devices_in(hit.message) and not hit.case.mentions(r"\bcuda"):
        return DeviceMismatch.likely("a tensor is still on the meta device", "load real weights into the model")
    return _mismatch(hit)


@on_unknown
def contrasted_devices(hit: Hit) -> Diagnosis | None:
    kinds = {device.partition(":")[0] for device in devices_in(contrast_in(hit))}
    return _mismatch(hit).hedged().ranked(Standing.WEAK) if kinds >= {"cpu", "cuda"} else None


@on_unknown
def asserted_on_gpu(hit: Hit) -> Diagnosis | None:
    is_bare = hit.error and hit.error.name in ("AssertionError", "") and not hit.error.message.strip()
    if not (is_bare and re.match(r"assert\b(?:(?!\bnot \S*is_cuda|==).){0,200}\.is_cuda\)?$", hit.code)):
        return None
    advice = "run it on a GPU, and move the model and its inputs there (often a `--cuda` option)"
    return DeviceMismatch.likely("this code takes only CUDA tensors, and got one on the CPU", advice)


@on("expected {device|backend} {cpu|cuda|mps}{...30}but got {device|backend}")
def device_and_dtype(hit: Hit) -> Diagnosis:
    """Some releases give both for each tensor, whichever differs."""
    return wrong_dtype(hit) if len(devices_in(hit.message)) == 1 and dtypes_in(hit.message) else _mismatch(hit)


def _on_gpu(text: str) -> list[bool]:
    """Return whether each type name in a text, such as `torch.cuda.FloatTensor`, is a GPU's."""
    return [bool(cuda) or prefix in ("CUDA", "MPS") for cuda, prefix in _TENSOR_TYPE.findall(text[:_MESSAGE_START])]


@on("Input type ({first:text}) and {weight|bias} type ({second:text})")
def input_and_weights(hit: Hit) -> Diagnosis:
    on_gpu = _on_gpu(f"{hit['first']} {hit['second']}")
    if len(set(on_gpu)) < 2:
        return wrong_dtype(hit)
    return _mismatch(hit, f": the {'weights are' if on_gpu[0] else 'input is'} still on the CPU")


@on(
    "Expected object of type {first:text} but found type {second:word}",
    "expected type {first:word} but got {second:word}",
    "but got {torch.|CUDA|CPU}{...30} instead (while checking arguments for",
    "Expected a Tensor of type {first:word} but found a type {second:word}",
    "to have the same type as tensor for argument",
)
def tensor_types(hit: Hit) -> Diagnosis | None:
    """Older messages give device and dtype as one type name, so either may be the difference."""
    names = f"{hit['first']} {hit['second']}" if hit["first"] else hit.message
    if hit["second"] == "Variable":  # before 0.4, the type follows in brackets, and may be wrapped
        names = re.sub(r"(?<=\[)[^\]]{1,40}", lambda name: name[0].replace(" ", ""), hit.message)
    if len(set(_on_gpu(names))) == 2:
        return _mismatch(hit, ": one is on the CPU, another on the GPU")
    return wrong_dtype(hit) if dtypes_in(names) else None


@on("received an invalid combination of arguments - got ({...200}torch.cuda.")
def no_overload_for_types(hit: Hit) -> Diagnosis | None:
    return tensor_types(hit) if "Variable" not in hit.message and len(_on_gpu(hit.message)) > 1 else None


@on(
    "can't convert {device:word} device type tensor to numpy",
    "can't convert CUDA tensor to numpy",
    "Use Tensor.cpu() to copy the tensor to host memory first",
    "numpy conversion for {...20}Tensor is not supported",
)
def numpy_of_gpu_tensor(hit: Hit) -> Diagnosis:
    return GpuTensorOnHost.certain(
        f"NumPy was given a tensor on {hit['device'] or 'the GPU'}",
        "convert it with `.detach().cpu().numpy()`; for a list of tensors, `torch.stack(items).cpu()`",
    )


@on("only {dense CPU tensors|CPU memory} can be pinned")
def pinning_gpu_tensor(hit: Hit) -> Diagnosis:
    return GpuTensorOnHost.certain(
        "the DataLoader pins host memory, but the dataset returns tensors that are already on the GPU",
        "return CPU tensors from the dataset and move them in the training loop, or pass `pin_memory=False`",
    )


@on(
    "argument should be a 1D CPU int64 tensor{?}, but got {n:int}D {device:word}", "batch_sizes should always be on CPU"
)
def lengths_on_gpu(hit: Hit) -> Diagnosis | None:
    message = "since PyTorch 1.7, `pack_padded_sequence` needs its lengths on the CPU"
    return None if hit["device"] == "cpu" else GpuTensorOnHost.certain(message, "pass `lengths.cpu()`")
