"""CUDA's shared libraries."""

import re
from collections.abc import Sequence

from torchtriage.catalogue.stack.installing import reinstall
from torchtriage.catalogue.stack.toolkit import BUILD_FAILED
from torchtriage.engine import commands
from torchtriage.engine.case import Case, Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.report import Fix
from torchtriage.stack.names import some

VERSIONED_LIBRARY = r"(?i)nccl|cublas|cudnn|cusparse|cusolver|nvJitLink|cupti|nvrtc|nvshmem|cufft"


class CudaLibraryMissing(Diagnosis, id="cuda-library-missing"):
    """A CUDA shared library is not found.

    Either one of the `nvidia-*` packages that PyTorch depends on is absent, or an extension was linked against a CUDA
    version that is not installed.
    Fix: Reinstall PyTorch with its dependencies, or install the extension's build for PyTorch's CUDA.
    """

    @classmethod
    def of(cls, libraries: Sequence[str], needed_by: str | None) -> Diagnosis:
        return cls.certain(f"{needed_by or 'the program'} needs {some(libraries)}, which the loader cannot find")

    @classmethod
    def in_log(cls, case: Case, library: str, package: str | None) -> Diagnosis:
        is_torchs = package in (None, "torch", "nvidia")
        advice = reinstall(case.facts.stack) if is_torchs else f"install the build of {package} for PyTorch's CUDA"
        major = re.fullmatch(r"lib(cudnn|cudart|cublas)\w*\.so\.(\d+)[\d.]*", library)
        wanted = major and f"{'cuDNN' if major[1] == 'cudnn' else 'CUDA'} {major[2]}"
        other = wanted and (
            f"whatever needs it was built for {wanted}: reinstall or rebuild it to match PyTorch's, or install "
            f"{wanted} and put its folder on LD_LIBRARY_PATH"
        )
        fault = cls.of([library], package).advising(advice, other, commands.env("see what is installed"))
        return fault.explaining(text=r"cudnn|cublas|nvrtc|Failed to import")


class CudaLibraryConflict(Diagnosis, id="cuda-library-conflict"):
    """A foreign copy of a CUDA library is loaded.

    `LD_LIBRARY_PATH`, or a package imported earlier, supplies another cuDNN, cuBLAS, NCCL or nvJitLink than the one
    that PyTorch was built with.
    Fix: Run without `LD_LIBRARY_PATH`. If that does not help, reinstall PyTorch so that its own `nvidia-*` packages
    return.
    """

    @classmethod
    def of(cls, library: str) -> Diagnosis:
        return cls.certain(
            f"another version of {library} was loaded than the one that PyTorch was built with",
            Fix("run with PyTorch's own libraries", "unset LD_LIBRARY_PATH"),
            commands.env("if that does not help, reinstall torch so that its `nvidia-*` packages match; see"),
        ).explaining(text=r"cudnn|cublas|nccl|engine")


@on(
    "cuDNN version {incompatibility|mismatch}",
    "but linked against {n:int}",
    "CUDNN_STATUS_{SUBLIBRARY_VERSION_MISMATCH|VERSION_MISMATCH}",
    "Mismatched NCCL version detected",
    "[WinError 127] {...200}{cudnn|cublas|cusparse|cusolver|nvJitLink}",
    "Could not load symbol cudnn",
)
def other_version_loaded(hit: Hit) -> Diagnosis | None:
    library = re.search(VERSIONED_LIBRARY, hit.message)
    return CudaLibraryConflict.of(library[0]) if library else None


@on("libcuda.so cannot found", LinePattern("cannot find -lcuda", r"cannot find -lcuda\b"))
def driver_library_not_linked(hit: Hit) -> Diagnosis:
    return CudaLibraryMissing.certain(
        "the build cannot find the driver's `libcuda.so`, which Triton and some extensions link against",
        Fix("where `nvidia-smi` works, refresh the loader's cache", "sudo ldconfig"),
        "or name its folder in `TRITON_LIBCUDA_PATH` (in Apptainer, `/.singularity.d/libs`), or the toolkit's "
        "`lib64/stubs` in `LIBRARY_PATH`",
    ).explaining(text=BUILD_FAILED)


@on(
    "CUDA Setup failed despite {GPU|CUDA} being available",
    "CUDA SETUP: Setup Failed!",
    "Configured CUDA binary not found at",
    "libbitsandbytes_cpu.so: undefined symbol",
)
def bitsandbytes_without_cuda(hit: Hit) -> Diagnosis | None:
    """Some releases only print this, and a job that quantizes nothing goes on."""
    diagnosis = CudaLibraryMissing.likely(
        "bitsandbytes could not load its library for this CUDA version",
        "upgrade bitsandbytes: old releases look for a CUDA toolkit, and have no library for later CUDA versions",
        Fix("see what it looks for, and add that folder to `LD_LIBRARY_PATH`", "python -m bitsandbytes"),
    )
    return diagnosis.explaining(text="bitsandbytes").ranked(Standing.WEAK) if hit.error else None


@on(LinePattern("cannot find -lcu", r"cannot find -l(?P<library>cu(?:dart|rand|blas|fft|file|sparse|solver|dnn))"))
def toolkit_library_not_linked(hit: Hit) -> Diagnosis:
    return CudaLibraryMissing.certain(
        f"the linker does not find the toolkit's `lib{hit['library']}.so`",
        "add the folder that holds it to `LIBRARY_PATH`: conda's toolkit has `lib`, where builds look in `lib64`",
    ).explaining(text=BUILD_FAILED)
