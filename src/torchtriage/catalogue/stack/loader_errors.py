"""The dynamic loader's errors. Whoever owns the missing symbol or library is the party that has changed."""

import re

from torchtriage.catalogue.packages.broken import PackageBroken
from torchtriage.catalogue.stack.companions import COMPANION_NAMES, mismatched_companion
from torchtriage.catalogue.stack.evidence import extension_in
from torchtriage.catalogue.stack.extensions import ExtensionAbiMismatch
from torchtriage.catalogue.stack.libraries import VERSIONED_LIBRARY, CudaLibraryConflict, CudaLibraryMissing
from torchtriage.catalogue.stack.toolkit import ToolkitTorchMismatch
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.knowledge.packages import EXTENSIONS, is_compiled
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.stack.binaries import demangled

_CUDA_LIBRARY = (
    r"(?:lib)?(?:cudart|cublas|cudnn|cufft|curand|cusolver|cusparse|cupti|cufile|nccl|nvrtc|nvjitlink"
    r"|nvtoolsext|nvshmem|nvtx|npp|nvjpeg)"
)
_CUDA_SYMBOL = (
    r"_{0,2}(?:nccl|cublas|cudnn|cusparse|cusolver|nvJitLink|cuda[A-Z]|cupti|nvrtc|nvshmem|cufft)"
    r"|_ZN?\w{0,6}?\d{1,2}cudnn"
)
_TORCH_SYMBOL = (  # markdown eats the first underscore of some
    r"_Z\w{0,6}?(?:3c10|2at|5torch|6caffe2|4c10d|8pybind11)|_Z\w*(?:N2at6Tensor|N3c10)|TH[CP]?[A-Z]"
    r"|aoti_torch|torch_|(?:at|c10|torch)::|ZN.*(?:3c10|2at|5torch)"
)
_LOADS = r"torch/_ops\.py$|^ctypes/"
_TORCH_LIBRARY = r"lib(?:torch|c10|caffe2|ATen|THC?|shm)[\w.]*"


def _importer(hit: Hit) -> str | None:
    """Return the package whose binary failed to load: from the binary's path, else from the frame that imported it."""
    if path := re.search(r"-packages[/\\]{1,2}(\w{1,80})[^\s:'\"]{0,300}\.(?:so|pyd|dylib|dll)", hit.message):
        return path[1]
    importing = [one for one in hit.frames if one.package != "python" and not re.search(_LOADS, one.path)]
    if importing and importing[-1].package:
        return importing[-1].package
    typed = hit.case.logged(rf"\b(?:from|import) ({COMPANION_NAMES})\b.{{0,60}}\s{{1,4}}Traceback")  # at the prompt
    # Only the companion that is said to fail on import; one that is merely among a script's imports proves nothing.
    told = hit.case.mentions(rf"(?:importing|import of|(?:not|n't|to) import) `?({COMPANION_NAMES})\b")
    return typed[1] if typed else told[1] if told else None


def _for_another_torch(hit: Hit, package: str | None, why: str) -> Diagnosis:
    if package and re.fullmatch(COMPANION_NAMES, package):
        return mismatched_companion(hit.case, package).noting(why)
    if package == "torch":
        return CudaLibraryConflict.of("one of torch's own libraries").hedged()
    return ExtensionAbiMismatch.in_log(hit, package).noting(why)


@on(
    "undefined symbol: {symbol:word}",
    "Symbol not found: {symbol:word}",
    "symbol {symbol:word}{,|} version {...40} not defined in file",
    "version `lib{...40}' not found (required by",
)
def undefined_symbol(hit: Hit) -> Diagnosis | None:
    symbol, package = re.sub(r"^__Z", "_Z", hit["symbol"]), _importer(hit)
    if re.match(_CUDA_SYMBOL, symbol) or re.search(rf"version .?{_CUDA_LIBRARY}", hit.message, re.I):
        library = re.search(VERSIONED_LIBRARY, symbol or hit.message)
        if not library and package not in ("torch", "nvidia", None):
            return ToolkitTorchMismatch.compiled(package)
        return CudaLibraryConflict.of(library[0] if library else "the CUDA runtime")
    if re.match(r"_Z\w{0,4}St\d", symbol) and (extension := extension_in(hit)):
        return ExtensionAbiMismatch.newer_cxx_runtime(extension)
    if not re.match(_TORCH_SYMBOL, symbol, re.A):
        return _stale_build(hit, symbol)
    return _for_another_torch(hit, package, f"it needs `{demangled(symbol)}`, which this PyTorch does not export")


def _stale_build(hit: Hit, symbol: str) -> Diagnosis | None:
    """Return the diagnosis for an extension that lacks a symbol of its own, or of a library other than torch."""
    if not (symbol and hit.error and hit.error.name == "ImportError" and (name := extension_in(hit))):
        return None
    return PackageBroken.likely(
        f"{name} needs `{demangled(symbol)}`, which nothing that is loaded has: its build is stale or incomplete",
        "delete its build folder, and rebuild it in this environment",
    ).ranked(Standing.WEAK)


@on(
    "{library:word}: cannot open shared object file",
    "Could not {load|locate} {|dynamic }library {library:word}",
    "Could not locate {library:word}. Please make sure it is in your library path",
    "{library:word}[0-9] not found in the system path",
    "Unable to load any of {...2}{library:word}",
    "failed to open {library:word}",
    "Library {library:word} is not found or cannot be loaded",
    "[WinError 126] {...200}Error loading {...300}lib{library:word}",
    "Library not loaded: @rpath/{library:word}",
)
def missing_library(hit: Hit) -> Diagnosis | None:
    library, package = hit["library"], _importer(hit)
    if "undefined symbol" in hit.message or "dynamic library" in hit.message:
        return None  # the first is another fault; the second is TensorFlow's start-up chatter
    if "NCCL INFO" in hit.line.text or library.startswith("libnccl-"):
        return None  # NCCL looks for optional plugins at every start
    if re.fullmatch(_TORCH_LIBRARY, library) and package != "torch":
        came_later = library == "libtorch_cpu.so" and hit.case.torch_before("1.5")
        if re.fullmatch(r"lib(?:c10|torch)(?:_cpu|_python)?\.so", library) and not came_later:
            return None  # every build has these: torch was just not imported first
        return _for_another_torch(hit, package, f"it is linked against {library}, which this PyTorch does not have")
    if not re.match(_CUDA_LIBRARY + r"|zlibwapi|caffe2_nvrtc", library, re.I):
        return None
    needed = re.search(r": (lib[\w.+-]{1,60}): cannot open", hit.message)
    library = needed[1] if needed else library
    if package and re.fullmatch(COMPANION_NAMES, package):
        return _for_another_torch(hit, package, f"it needs {library}, which belongs to another CUDA").hedged()
    return CudaLibraryMissing.in_log(hit.case, library, package)


@on(
    "[WinError 127]",
    "Windows fatal exception: code 0xc0000139",  # STATUS_ENTRYPOINT_NOT_FOUND
    LinePattern("DLL load failed", r"DLL load failed while importing (?P<module>\w{1,80})"),
    "DLL load failed{...60}The specified procedure could not be found",
    "Could not load this library: {...300}.{so|pyd}",
    "Could not find module '{...300}.pyd' (or one of its dependencies)",
)
def unnamed_symbol(hit: Hit) -> Diagnosis | None:
    """Windows does not name the missing symbol, so only a known extension or companion is blamed."""
    package = _importer(hit) or extension_in(hit) or hit["module"]
    is_built_for_torch = re.search(f"{EXTENSIONS}|{COMPANION_NAMES}", package, re.I) or (
        is_compiled(package) and "module could not" not in hit.message
    )
    if package == "torch" and re.search(r"127\].{0,400}Error loading", hit.message):
        return PackageBroken.likely(
            "a DLL of torch lacks a function: it is left from another release, or another copy was found first",
            "uninstall torch with both pip and conda, delete what is left of its folder, and reinstall it",
        ).ranked(Standing.WEAK)
    if not is_built_for_torch or hit.case.said("undefined symbol"):
        return None
    fault = _for_another_torch(hit, package, "its binary does not load against this PyTorch's libraries")
    return fault.hedged().ranked(Standing.WEAK)
