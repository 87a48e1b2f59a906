"""Tensors of a dtype that an operation does not take."""

import re

from torchtriage.catalogue.stack.unused_gpu import gpu_went_unused
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.model.diagnosis import Diagnosis, Standing

_DTYPE = re.compile(
    r"(?i)(?<![a-z])(?:CUDA|CPU|MPS)?(bfloat16|float8_\w{1,12}|float(?:16|32|64)?|half|double|long|u?int(?:8|16|32|64)?"
    r"|short|byte|(?:unsigned )?char|bool|complex\w{0,6})(?:Tensor|Type)?\b"
)
_NAMES = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "byte": "uint8",
    "unsigned char": "uint8",
    "char": "int8",
}
_TAKES_INDICES = r"nll_loss|cross_entropy|NLLLoss|embedding|index|indices|gather|scatter|one_hot"
_TAKES_FLOATS = r"binary_cross_entropy|mse_loss|l1_loss|huber_loss|kl_div"
_TO_INT64 = "class labels and indices must be int64: call `.long()` on them"
_CONTRAST = r"(?i)\b(?:expect\w*|must|should|requires?)\b.{0,200}\b(?:but|got|found)\b|mismatch|not match|the same"
_DEMANDS_A_DTYPE = r"(?:must|should) (?:\w+ ){0,4}(?:same )?dtype\b|Supported dtypes: \[torch"
_MESSAGE_START = 400  # characters. Later dtypes are those of overloads or of general advice


class DtypeMismatch(Diagnosis, id="dtype-mismatch"):
    """An operation got a dtype that it does not take.

    Matrix products and convolutions do not promote types, and indices and class labels must be integers. NumPy arrays
    arrive as float64, and images as uint8.
    Fix: Convert the odd one out, with `.float()`, `.long()` or `.to(other.dtype)`.
    """

    setting = "set one precision for all parts of the model (`dtype`, `fp16`, `bf16`), or float32 throughout"


class OpUnsupportedOnDevice(Diagnosis, id="op-unsupported-on-device"):
    """There is no kernel for this device and dtype.

    Older CPU builds lack most half-precision kernels, CUDA has no integer matrix product, and MPS lacks float64 and a
    number of operations.
    Fix: Use float32, or run that operation on another device.
    """


def dtypes_in(message: str) -> list[str]:
    """Return the dtypes that a message names, in today's spelling."""
    names = _DTYPE.findall(message[:_MESSAGE_START].lower())
    return list(dict.fromkeys(_NAMES.get(name, name) for name in names))


@on(
    "Expected object of scalar type",
    "Expected tensor for argument #{...40} to have {scalar type|one of the following scalar types}",
    "must have the same dtype",
    "to have the same dtype",
    "must have the same scalar type",
    "Found dtype {...20} but expected",
    "expected dtype {...20} but got dtype",
    "can't be cast to the desired output type",
    "tensors used as indices must be long",
    "Expected dtype int{64|32/int64|32 or int64} for index",
    "Index put requires the source and destination dtypes match",
    "one_hot is only applicable to index tensor",
    "expected target dtype to be Long or Byte",
    "Expected floating point type for target with class probabilities",
    "could not infer output dtype. Input dtype must be",
    "Can only calculate the mean of floating types",
    "only supports boolean masks, but got",
    "expected mask dtype to be Bool",
    "where expected condition to be a boolean tensor",
    "Only Tensors of floating point {and complex dtype|dtype} can require gradients",
    "Input and parameter tensors are not the same dtype",
    "input must have the type torch.{...12}, got type",
    "input dtype ({...20}) does not match weight dtype",
    "mixed dtype (CPU)",
    "Expected attn_mask dtype to be bool",
    "invalid dtype for bias - should match query's dtype",
    "FlashAttention only support{s|} fp16 and bf16 data type",
    "can't convert np.ndarray of type",
    "too many dimensions 'str'",
    "Got unsupported ScalarType",
    "value cannot be converted to type {at::Half|c10::Half} without overflow",
    "Input tensor should be a float tensor",
    "returned an invalid gradient at index {n:int} - expected type",
    "expected scalar type",
    "expected both vectors to have same dtype",
    "expected {Double|Float|Half|Long|Byte|Int} tensor (got",
)
def wrong_dtype(hit: Hit) -> Diagnosis:
    names = dtypes_in(hit.message)
    advice = "convert one of them, as in `x.to(weight.dtype)`"
    if re.search(r"numpy\.(?:str|object)_|dimensions 'str'", hit.message):
        advice = "encode the strings or objects as numeric values first"
    elif hit.within(_TAKES_FLOATS, 3) or re.search(r"Found dtype (?:Long|Int|Bool|Byte)", hit.message):
        advice = "the loss takes a target of the prediction's dtype: call `.float()` on the target"
    elif re.search(r"(?i)desired output type (?:long|int|__int|byte|bool)", hit.message):
        advice = "an in-place result keeps its integer dtype: make the other operands integers (`.long()`, `int(x)`)"
    elif "one_hot" in hit.message:
        advice = _TO_INT64
    elif "float64" in names and "float32" in names:
        advice = "call `.float()` on the float64 one; NumPy arrays are float64 unless told otherwise"
    elif "int64" in names and (re.search(_TAKES_INDICES, hit.message) or hit.within(_TAKES_INDICES, 3)):
        advice = _TO_INT64
    elif "uint8" in names and "float32" in names:
        advice = "convert images to float first: `x.float() / 255`"
    elif {"float16", "bfloat16"} & set(names):
        advice = "cast the input to the weights' dtype, or run the model under `torch.autocast`"
    found = f": {' against '.join(names)}" if len(names) == 2 else ""
    return DtypeMismatch.certain(f"an operation got a dtype that it does not take{found}", advice)


def contrast_in(hit: Hit) -> str:
    """Return a RuntimeError's first line if it sets what it got against what it wanted, and else "".

    Extensions and less common kernels word a wrong dtype or device in hundreds of ways.
    """
    line = hit.error.message.partition("\n")[0] if hit.error and hit.error.type.endswith("RuntimeError") else ""
    line = line[:_MESSAGE_START]
    return line if re.search(_CONTRAST, line) and not re.search(r"(?i)version|backend|compiled", line) else ""


@on_unknown
def contrasted_dtypes(hit: Hit) -> Diagnosis | None:
    says_so = hit.error and re.search(_DEMANDS_A_DTYPE, hit.error.opening) and hit.case.may_be_torch
    return wrong_dtype(hit).hedged().ranked(Standing.WEAK) if says_so or len(dtypes_in(contrast_in(hit))) > 1 else None


@on(
    "{op:word} is not implemented for type torch.{cuda.|}{dtype:word}Tensor",
    "{op:word}\" not implemented for '{dtype:word}'",
    "{op:word} not supported on CPUType for {dtype:word}",
)
def no_kernel_for_dtype(hit: Hit) -> Diagnosis | None:
    op, dtype = hit["op"], next(iter(dtypes_in(hit["dtype"])), None)
    if dtype is None or op.startswith("_amp_") or op in ("is", "function"):
        return None
    if re.match(r"b?float16|float8|complex", dtype) and not re.search("nll_loss.*index", op):
        if "cuda" not in op.lower() and (dtype == "float16" or "cpu" in op.lower()):
            return _no_cpu_kernel(hit, op, dtype)
        return OpUnsupportedOnDevice.certain(f"this PyTorch has no {dtype} kernel for `{op}`", "cast to float32 there")
    if re.match(r"(?:addmm|baddbmm|bmm|dot|addmv)_(?:impl_)?cuda", op):
        return OpUnsupportedOnDevice.certain(f"CUDA has no {dtype} matrix product", "multiply in float32")
    advice = _TO_INT64 if re.search("nll_loss|index", op) else "call `.float()` on its input"
    return DtypeMismatch.likely(f"`{op}` does not take {dtype}", advice)


def _no_cpu_kernel(hit: Hit, op: str, dtype: str) -> Diagnosis:
    symptom = OpUnsupportedOnDevice.certain(
        f"this PyTorch has no {dtype} kernel for `{op}` on the CPU",
        "run the model in float32 (`model.float()`) when it is on the CPU",
        "if you meant to use a GPU, check why it was not chosen: `torch.cuda.is_available()`",
    )
    fell_back = hit.case.logged(r"cuda (?:is )?(?:not |un)available|is_available\(\)\W{1,6}False")
    return (fell_back and gpu_went_unused(hit, symptom)) or symptom


@on(
    "The operator '{op:word}' is not {currently|current} implemented for the MPS device",
    "Cannot convert a MPS Tensor to float64",
    "is not supported on MPS",
    "are not supported on MPS",
    "MPS support{...80}starting from macOS",
    "MPS {|device }{does not|doesn't} support",
    "to the MPS backend but it does not have support for that dtype",
    "Output channels > 65536 not supported at the MPS device",
    "MPSGraphUtilities.mm{...200}{are not broadcast compatible|error: incompatible dimensions}",
    "Adaptive pool MPS: input sizes must be divisible",
    "total bytes of NDArray > 2**32",
    "does not support tensor dims larger than INT_MAX",
)
def mps_gap(hit: Hit) -> Diagnosis:
    if "float64" in hit.message:
        return OpUnsupportedOnDevice.certain(
            "Apple's MPS has no float64", "convert to float32, with `.float()`, before `.to('mps')`"
        )
    if re.search("NDArray|INT_MAX", hit.message):
        advice = "use a smaller input or tiles, or run this on the CPU"
        return OpUnsupportedOnDevice.certain("Apple's MPS backend does not take a tensor this large", advice)
    missing = f"`{hit['op']}`" if hit["op"] else "this operation or dtype"
    return OpUnsupportedOnDevice.certain(
        f"Apple's MPS backend lacks {missing}",
        "update macOS to the version that the message names" if re.search(r"(?i)macOS \d", hit.message) else None,
        "upgrade PyTorch, or let missing operations run on the CPU with `PYTORCH_ENABLE_MPS_FALLBACK=1`",
        "for a dtype, use float16 or float32 weights instead" if re.search("dtype|BFloat", hit.message) else None,
    )


@on("Could not run '{op:word}' with arguments from the '{backend:word}' backend")
def no_kernel_for_backend(hit: Hit) -> Diagnosis | None:
    op, backend = hit["op"], hit["backend"]
    if backend == "CUDA" and (op.startswith("aten::empty") or not op.startswith(("aten::", "quantized::"))):
        return None  # a whole package lacks CUDA, which is a matter of how it was built
    if backend == "CUDA" and op.startswith("quantized::"):
        return OpUnsupportedOnDevice.certain(
            f"`{op}` has no CUDA kernel: models that `torch.ao.quantization` converts run only on the CPU",
            "keep this model and its inputs on the CPU; for a GPU, quantize with torchao or use half precision",
        )
    return OpUnsupportedOnDevice.certain(
        f"`{op}` has no kernel for the {backend} backend",
        "run it on a GPU: only that has a kernel" if backend == "CPU" and not op.startswith("aten::") else None,
        "convert the tensor (to dense, to float, or to another device such as the CPU) before this operation",
    )


@on("Not implemented on {the |}CPU")
def cuda_only(hit: Hit) -> Diagnosis:
    return OpUnsupportedOnDevice.likely(
        "this operation has only a CUDA kernel",
        "run it on a GPU; if it was on one, its extension was built without CUDA: rebuild that where `nvcc` works",
    )


@on("batch must contain tensors, {numpy arrays, |}numbers, dicts or lists; found")
def not_collated(hit: Hit) -> Diagnosis | None:
    if "PIL." in hit.message:
        return DtypeMismatch.certain("the data set returns PIL images", "end its transform with `ToTensor()`")
    if not re.search(r"found (?:object|[<|][US]\d)", hit.message):
        return None
    message = "a sample is a NumPy array of objects or strings"
    return DtypeMismatch.certain(message, "encode or drop the columns that are not numbers, then `.astype('float32')`")
