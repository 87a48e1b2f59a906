"""The compiler and the headers with which extensions and Triton's launchers are built."""

import re
from collections.abc import Callable, Iterator

from torchtriage.catalogue.stack.libraries import CudaLibraryMissing
from torchtriage.catalogue.stack.toolkit import BUILD_FAILED
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.knowledge import toolkits
from torchtriage.knowledge.versions import dotted, minor_of, numbers, within
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized
from torchtriage.model.report import Fix
from torchtriage.model.stack import Stack
from torchtriage.stack.judgement import Part, on_stack

_TORCH_NEEDS_GCC_9 = "2.2-"
_EMBEDDED = r"python_embedd?ed"


class HostCompilerUnsupported(Diagnosis, id="host-compiler-unsupported"):
    """The C++ compiler is absent or of the wrong version.

    Extensions, Triton and `torch.compile` need a host compiler. PyTorch's headers set its lowest version, and each CUDA
    toolkit sets its highest.
    Fix: Install a compiler in the range that both accept, and name it in `CC` and `CXX`.
    """

    @classmethod
    def absent(cls, windows: bool) -> Diagnosis:
        msvc = "install Visual Studio's C++ build tools with the Windows SDK, and run from their x64 prompt"
        return cls.certain("no C or C++ compiler was found", msvc if windows else "install gcc and g++")


class PythonHeadersMissing(Diagnosis, id="python-headers-missing"):
    """Triton or an extension's build finds no `Python.h`.

    Triton compiles a small C module at its first use, so `torch.compile` needs Python's headers too. Linux
    distributions ship them in a package of their own, and the embedded Python of a portable Windows app has none.
    Fix: Install `python3-dev` for this Python. For an embedded one, copy `include` and `libs` from a full installation.
    """


def _no_headers(hit: Hit) -> Diagnosis:
    stack, named = hit.case.facts.stack, hit.case.logged(r"(?:-I/usr/include/|-l)python3\.?(\d{1,2})\b")
    version = f"3.{named[1]}" if named else dotted(minor_of(stack.python)) if stack.python else "3"
    advice: list[str | Fix]
    if stack.os == "windows" or hit.case.logged(_EMBEDDED):
        advice = [
            f"copy the folders `include` and `libs` (not `Lib`) of a full Python {version} beside this python.exe"
        ]
    else:
        advice = [
            Fix(f"install them (with dnf, `python{version}-devel`)", f"sudo apt-get install python{version}-dev"),
            "or, without root, use a Python from conda or uv, which comes with its headers",
        ]
    diagnosis = PythonHeadersMissing.certain("this Python lacks the headers that compiling a C module needs", *advice)
    return diagnosis.explaining(text=BUILD_FAILED + "|triton|inductor")


on(
    "Python.h: No such file",
    "{include file|fatal error:} 'Python.h' {|file }not found",
    "Cannot open include file: 'Python.h'",
    "cannot open {input |}file 'python3{n:int}.lib'",
    "library 'python3{n:int}' not found",
)(_no_headers)


@on("{cuda_utils|hip_utils|main|__triton_launcher}.c', '-O3'{...2000}returned non-zero exit status")
def triton_cannot_compile(hit: Hit) -> Diagnosis:
    """The compiler's own words go to standard error, and are seldom quoted. Its command still shows which Python."""
    if hit.case.logged(_EMBEDDED + r"|-I/usr/include/python3|Failed to find Python libs"):
        no_driver = CudaLibraryMissing.possibly("if the headers are there, the linker may lack `libcuda.so`")
        return _no_headers(hit).hedged().or_else(no_driver).ranked(Standing.WEAK)
    return Unrecognized.undecided(
        "Triton could not compile its C module",
        "run the command in this message by hand, or look above it, for the compiler's own error",
        PythonHeadersMissing.possibly("this Python may lack `Python.h`"),
        HostCompilerUnsupported.possibly("the compiler may not suit this system: name another in CC"),
    )


def _too_new(newest: int | None = None) -> Diagnosis:
    return HostCompilerUnsupported.certain(
        "the C++ compiler is newer than this CUDA toolkit accepts" + (f" (GCC {newest} at most)" if newest else ""),
        _use_gcc(newest) if newest else "install an older GCC and name it in CC and CXX",
        "or move to a later toolkit",
    )


def _too_old(wanted: int | None = None) -> Diagnosis:
    advice = _use_gcc(wanted) if wanted else "install a newer GCC and name it in CC and CXX"
    return HostCompilerUnsupported.certain("the C++ compiler is too old for this PyTorch's headers", advice)


def _use_gcc(major: int) -> Fix:
    return Fix(f"install GCC {major} and build with it", f"export CC=gcc-{major} CXX=g++-{major}")


@on_stack[Part.EXTENSIONS]
def unfit_gcc(stack: Stack) -> Iterator[Diagnosis]:
    if not (stack.nvcc and stack.gcc and numbers(stack.gcc)) or stack.os == "windows":
        return
    gcc, newest = numbers(stack.gcc)[0], toolkits.newest_gcc(stack.nvcc)
    if newest and gcc > newest:
        yield _too_new(newest)
    elif stack.torch and within(stack.torch, _TORCH_NEEDS_GCC_9) and gcc < 9:
        yield _too_old(newest or 11).noting(f"torch {stack.torch} needs GCC 9 or newer")


def _on_message(*wordings: str, fault: Callable[[Hit], Diagnosis], only_warns: bool = False) -> None:
    """Add a detector for words that any C++ build can print, unless it is another framework's."""

    @on(*wordings)
    def unfit_compiler(hit: Hit) -> Diagnosis | None:
        if not hit.case.may_be_torch:
            return None
        diagnosis = fault(hit).hedged().ranked(Standing.WARNING) if only_warns else fault(hit)
        return diagnosis.explaining(text=BUILD_FAILED + "|WinError 2" + "|Segmentation" * only_warns)


_on_message(
    "unsupported GNU version{?}! gcc versions later than {newest:int} are",
    "unsupported clang version",
    "is greater than the maximum required version by CUDA",
    "parameter packs not expanded with",
    fault=lambda hit: _too_new(hit.number("newest")),
)
_on_message(
    "unsupported Microsoft Visual Studio version",
    "Unexpected compiler version, expected CUDA",
    fault=lambda hit: HostCompilerUnsupported.certain(
        "Visual Studio is newer than this CUDA toolkit accepts",
        "install the build tools of Visual Studio 2019, and build in their x64 Native Tools prompt",
        "or move to a later toolkit",
    ),
)
_on_message(
    "is less than the minimum required version by CUDA",
    "You're trying to build PyTorch with a too old version of GCC",
    "{You need C++14|You need C++17|C++14 or later compatible compiler is required|C++17 or later "
    "compatible compiler is required} to {compile|use}",
    "pybind11 {...12}requires MSVC",
    "unrecognized command{-| }line option {...4}-std=c++{14|17|20}",
    fault=lambda hit: _too_old(),
)
_on_message(
    "Command '['{where|which}', '{cl|c++|g++}']' returned non-zero",
    "Cannot find compiler 'cl.exe' in PATH",
    "Microsoft Visual C++ 14.0 {or greater |}is required",
    "Could not find MSVC/GCC/CLANG installation",
    "Failed to find {MSVC|Windows SDK}",
    "Cannot open include file: '{corecrt|io|basetsd|stddef|stdio|assert|windows}.h'",
    "running build_ext{...200}error: [WinError 2]",
    "Failed to find C compiler",
    "No working C++ compiler found",
    "Compiler: cl is not found",
    "error trying to exec 'cc1plus'",
    "cannot execute {...2}cc1plus",
    "{g++|c++|gcc}: {command |}not found",
    "command '{gcc|g++|cl.exe|x86_64-linux-gnu-gcc}' failed: {No such file|None}",
    "Failed to preprocess host compiler properties",
    "CMAKE_{C|CXX}_COMPILER not set, after EnableLanguage",
    "No CMAKE_{C|CXX}_COMPILER could be found",
    fault=lambda hit: HostCompilerUnsupported.absent(
        windows=hit.case.facts.stack.os == "windows"
        or bool(re.search(r"\bcl\b|Visual|MSVC|Win|include file", hit.message))
    ),
)
_on_message(
    "error: unsupported option '-fopenmp'",
    fault=lambda hit: HostCompilerUnsupported.certain(
        "the C++ compiler is Apple's clang, which has no OpenMP", "install LLVM and name it in CC and CXX"
    ),
)
_on_message(
    "is not compatible with the compiler Pytorch was",
    fault=lambda hit: HostCompilerUnsupported.certain(
        "the C++ compiler is not the kind that PyTorch was built with", "name g++ in CXX"
    ),
    only_warns=True,
)
_on_message(
    "Your compiler ({...60}) may be ABI-incompatible with PyTorch", fault=lambda hit: _too_old(), only_warns=True
)
_on_message(
    "Error checking compiler version for cl", fault=lambda hit: HostCompilerUnsupported.absent(True), only_warns=True
)
