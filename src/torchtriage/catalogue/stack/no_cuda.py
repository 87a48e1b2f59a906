"""PyTorch finds no GPU. The build, the driver, the environment and the code can each be why; the other facts decide."""

import re

from torchtriage.catalogue.checkpoints.loading import SAVED_ON_ANOTHER_DEVICE, CheckpointNeedsMapLocation
from torchtriage.catalogue.devices.dtypes import OpUnsupportedOnDevice
from torchtriage.catalogue.stack.builds import CpuOnlyBuild
from torchtriage.catalogue.stack.driver import DriverLibraryMismatch, DriverTooOld, outdated_driver
from torchtriage.catalogue.stack.evidence import GPU_ERRORS, in_container
from torchtriage.catalogue.stack.unused_gpu import gpu_went_unused
from torchtriage.catalogue.stack.vendors import wrong_vendor
from torchtriage.catalogue.stack.visibility import FABRIC_NOT_READY, InvalidDeviceOrdinal, NoGpuVisible
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized
from torchtriage.stack.builds import has_nvidia_hardware

_WITHOUT_A_GPU = (NoGpuVisible, CheckpointNeedsMapLocation, InvalidDeviceOrdinal, OpUnsupportedOnDevice)
_SAYS_NO_GPU = r"""(?xi)
      \b(?:cuda|gpus?)\ (?:is\ |are\ )?(?:not\ |un)(?:availab|found|detected)
    | \bno\ (?:nvidia\ |cuda\ )?(?:gpus?|gpu\ resources|cuda\ devices?)\ (?:is\ |was\ )?(?:availab|found|detected)
    | \bfailed\ to\ infer\ device\ type
    | \b(?:requires|need\ (?:to\ have\ )?)\ ?an?\ (?:nvidia\ |cuda\ )?gpu\b(?!\ (?:with|of)\ (?!cuda\ inst))
    | can\ only\ be\ used\ on\ cuda
"""
_SAYS_TOO_FEW_GPUS = r"""(?xi) available\ GPUs.{0,20}\ less\ than | required\ GPUs\ exceeds | not\ enough\ GPUs
    | No\ slot\ '\d+'\ specified | ^Device\ \d+\ is\ not\ recognized"""


@on(
    "NVIDIA driver on your system is too old",
    "CUDA driver version is insufficient for CUDA runtime version",
    "cudaErrorInsufficientDriver",
    "provided PTX was compiled with an unsupported toolchain",
    "unsatisfied condition: cuda>=",
    "API call is not supported in the installed CUDA driver",
)
def driver_refuses(hit: Hit) -> Diagnosis:
    return _foretelling(hit, DriverTooOld.in_log(hit.case))


@on(
    "forward compatibility was attempted on non supported HW",
    "Driver/library version mismatch",
    "system has unsupported display driver / cuda driver combination",
    "NVRM: API mismatch",
    "NVML_ERROR_LIB_RM_VERSION_MISMATCH",
    "NVMLError_LibRmVersionMismatch",
    "RM has detected an NVML/RM version mismatch",
    "does not match DSO version",
)
def driver_out_of_step(hit: Hit) -> Diagnosis:
    contained = in_container(hit.case) or bool(hit.case.mentions(r"compat\b"))
    return _foretelling(hit, DriverLibraryMismatch.after_update(contained))


def _foretelling(hit: Hit, fault: Diagnosis) -> Diagnosis:
    """PyTorch only warns of a driver's fault, and goes on as if there were no GPU."""
    standing = Standing.WARNING if hit.is_warning else Standing.ERROR
    return fault.ranked(standing).explaining(*_WITHOUT_A_GPU, text=GPU_ERRORS + "|nvml")


def _checkpoint_fault(hit: Hit) -> Diagnosis | None:
    """Return the fault of a checkpoint that was being restored to the GPU on which it was saved."""
    restoring = hit.within(r"torch/serialization\.py") and not hit.within(r"map_location=(?!None)(?!map_location)")
    return saved_elsewhere(hit) if restoring else None


@on(*SAVED_ON_ANOTHER_DEVICE)
def saved_elsewhere(hit: Hit) -> Diagnosis:
    """The checkpoint may not be to blame."""
    if re.search(r"map_location=(?!None)", hit.code) and "device_count" in hit.message:
        return InvalidDeviceOrdinal.in_log(hit)
    symptom = CheckpointNeedsMapLocation.on_loading(hit)
    return (gpu_went_unused(hit, symptom) if "is_available" in hit.message else None) or symptom


def _known_fault(hit: Hit) -> Diagnosis | None:
    is_cpu = hit.case.facts.stack.cuda == "cpu"
    fault = _checkpoint_fault(hit) or wrong_vendor(hit)
    return fault or (CpuOnlyBuild.in_log(hit.case) if is_cpu else outdated_driver(hit.case))


@on(
    "Torch not compiled with CUDA enabled",
    "module 'torch._C' has no attribute '_cuda_{setDevice|getDeviceCount|resetPeakMemoryStats|init|getDevice}'",
    "PyTorch is not linked with support for cuda devices",
    "Cannot initialize CUDA without ATen_cuda library",
    "Tensor not available. Torch not compiled",
    "Could not run 'aten::empty{_strided|.memory_format}' with arguments from the 'CUDA' backend",
    "Tried to instantiate dummy base class {Stream|Event}",
)
def cuda_not_compiled(hit: Hit) -> Diagnosis:
    return _checkpoint_fault(hit) or wrong_vendor(hit) or CpuOnlyBuild.in_log(hit.case)


@on(
    "Found no NVIDIA driver on your system",
    "No {CUDA|HIP} GPUs are available",
    "no CUDA-capable device is detected",
    "cudaErrorNoDevice",
    "only supported with GPUs, no GPUs found",
    "couldn't communicate with the NVIDIA driver",
    "could not select device driver",
    "nvidia-container-cli: initialization error",
    "{unknown or invalid runtime name:|Unknown runtime specified} nvidia",
    "NVIDIA Driver was not detected",
    "{libcuda|libnvidia-ml}.so.1: cannot open shared object file",
    "Setting the available devices to be zero",
    "Error {100|304}: {no CUDA|OS call failed}",
    *FABRIC_NOT_READY,
    "Failed to initialize NVML: Unknown Error",
    "0 active drivers ([])",
    "CUDA unknown error - this may be due to an incorrectly set up environment",
    "CUDA driver initialization failed, you might not have a CUDA gpu",
    "Can't initialize NVML",
    "Cannot access accelerator device when none is available",
)
def no_gpu(hit: Hit) -> Diagnosis:
    victims = [] if hit.is_warning else [CheckpointNeedsMapLocation]
    return _known_fault(hit) or NoGpuVisible.in_log(hit.case).explaining(*victims, text="cuda|gpu")


@on(
    "No supported gpu backend found",
    "But your machine only has: []",
    "Invalid CUDA '{...40}' requested",
    "CUDA unavailable, invalid device",
    "Torch is not able to use GPU",
    "Mixed precision training with AMP or APEX{...120}can only be used on CUDA",
    "torch.cuda.is_available() should be True but is False",
)
def library_finds_no_gpu(hit: Hit) -> Diagnosis:
    """These only pass on what `torch.cuda.is_available()` or `device_count()` said."""
    case = hit.case
    if fault := _known_fault(hit):
        return fault
    if case.facts.gpu_count and case.mentions(r"is_available\(\): True"):
        return InvalidDeviceOrdinal.in_log(hit)
    if case.facts.stack.cuda or NoGpuVisible.is_indicated(case):
        return no_gpu(hit).hedged()
    if case.facts.stack.os == "linux" and not case.facts.stack.gpus:  # there, the default build has CUDA
        return no_gpu(hit).hedged().or_else(CpuOnlyBuild.possibly("the build may have no CUDA"))
    return Unrecognized.undecided(
        "PyTorch sees no GPU, and the log does not say why",
        commands.env("check the build, the driver and the environment"),
        CpuOnlyBuild.possibly("the build may have no CUDA"),
        DriverTooOld.possibly("the driver may be older than the build needs"),
        NoGpuVisible.possibly("the driver may be missing, or the GPU hidden"),
    )


@on_unknown
def said_to_have_no_gpu(hit: Hit) -> Diagnosis | None:
    """Projects test for their GPUs first, and refuse in words of their own, or with a bare `assert`."""
    assert hit.error
    test = hit.code if hit.code.startswith("assert ") and hit.error.name in ("AssertionError", "") else ""
    if "cuda.device_count()" in test or re.search(_SAYS_TOO_FEW_GPUS, hit.error.opening):
        return InvalidDeviceOrdinal.in_log(hit).hedged().ranked(Standing.WEAK)
    if (
        "NoneType" in hit.error.message[:100]
        and not hit.within("bitsandbytes", 1)
        and hit.within(r"(?i)version\.cuda\b|setup\.py:.*cuda_version.*split", 1)
    ):
        return CpuOnlyBuild.in_log(hit.case).hedged().noting("`torch.version.cuda` is None").ranked(Standing.WEAK)
    if hit.within(r"cpp_extension\.py:_get_cuda_arch_flags: arch_list\[-1\]", 1):
        message = "the build finds no GPU, so it cannot tell which architectures to compile for"
        return NoGpuVisible.certain(message, 'name them, as in `TORCH_CUDA_ARCH_LIST="8.0;8.6+PTX"`')
    divides = hit.error.name == "ZeroDivisionError" and re.search(r"% ?(?:num_gpus|\S*device_count\(\))", hit.code)
    refuses = (
        divides or re.match(r"assert [\w.]*cuda\.is_available", test) or re.search(_SAYS_NO_GPU, hit.error.opening)
    )
    return library_finds_no_gpu(hit).ranked(Standing.WEAK) if refuses else None


@on("cuda.is_available(){...24}False", "Is CUDA available: {False|No}", "CUDA {is not|not} available")
def reported_unavailable(hit: Hit) -> Diagnosis | None:
    """This is no error by itself. It becomes one where the facts show a GPU that should have worked."""
    case, stack = hit.case, hit.case.facts.stack
    if "deserialize" in hit.message or not has_nvidia_hardware(stack):
        return None
    fault = CpuOnlyBuild.in_log(case) if stack.cuda == "cpu" else outdated_driver(case, doubted=True)
    return fault and fault.ranked(Standing.WARNING).explaining(NoGpuVisible, OpUnsupportedOnDevice, text="cuda|gpu")


@on(
    "invalid device ordinal",
    "Invalid device id",
    "device >= 0 && device < num_gpus",
    "But your machine only has: [0",
    LinePattern("cudaErrorInvalidDevice", r"cudaErrorInvalidDevice(?!Function)"),
    "Invalid device argument {n:int}: did you call init",
    "is out of bounds for {n:int} available device",
)
def no_such_gpu(hit: Hit) -> Diagnosis:
    return _checkpoint_fault(hit) or InvalidDeviceOrdinal.in_log(hit)
