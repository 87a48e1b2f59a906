"""Installs that fail, and the system's libraries that a wheel expects."""

import re

from torchtriage.catalogue.jobs.hub import DownloadFailed
from torchtriage.catalogue.jobs.paths import PathMissing
from torchtriage.catalogue.packages import broken
from torchtriage.catalogue.packages.evidence import TORCH, Error
from torchtriage.catalogue.packages.interpreter import WrongInterpreter
from torchtriage.catalogue.packages.mismatch import PackageVersionMismatch, as_of
from torchtriage.catalogue.packages.missing import PackageMissing
from torchtriage.catalogue.stack.builds import TORCH_FAMILY, NoWheelForPlatform
from torchtriage.catalogue.stack.toolkit import BUILD_FAILED
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.report import Fix

# What wheels link against and minimal images lack, with Debian's and Ubuntu's packages for it.
_SYSTEM_PACKAGES = {
    "libGL.so.1": "libgl1 libglib2.0-0",
    "libgthread-2.0.so.0": "libglib2.0-0",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libSM.so.6": "libsm6 libxext6 libxrender1",
    "libXrender.so.1": "libsm6 libxext6 libxrender1",
    "libxcb.so.1": "libxcb1 libgl1 libglib2.0-0",
    "libEGL.so.1": "libegl1",
    "libgomp.so.1": "libgomp1",
    "libnuma.so.1": "libnuma1",
    "libsndfile.so": "libsndfile1",
    "libportaudio.so": "libportaudio2",
}
_HEADERS_WITH_RULES = r"""(?x) Python\.h | (?:crt|cub|cuda|thrust|THC?|THCUNN|ATen|c10|torch|hip)/
    | cu(?:da|dnn|blas|fft|rand|solver|sparse|pti) | nv(?:ml|rtc|tx|ToolsExt|/) | nccl"""
_PLACEHOLDERS = {"pytorch": "torch", "sklearn": "scikit-learn"}
_OLD_METADATA = "Please use pip<24.1 if you need to use this version"
_UNLOADED = r"^DLL load failed|(?P<gone>(?:not find|No such file or directory:) \S+-packages\S+\.(?:so|dll|pyd)\b)"


def system_library(error: Error) -> Diagnosis | None:
    """Return the diagnosis for a shared library of the system that is absent or too old."""
    importer = error.frames[-1].package if error.frames else None
    if said := error.says(r"libstdc\+\+\.so\.6: version (GLIBCXX_[\d.]+|CXXABI_[\d.]+) not found"):
        return PackageVersionMismatch.likely(
            f"the libstdc++ that was loaded first lacks {said[1]}, which {importer or 'a compiled package'} needs",
            Fix("in a conda environment, update its copy", "conda install -c conda-forge libstdcxx-ng"),
            "then load that copy before the system's: put `$CONDA_PREFIX/lib` first on LD_LIBRARY_PATH",
        )
    if (lost := error.says(_UNLOADED)) and (package := error.parties.owner(error.frame_using(""))):
        why = f"a compiled part of {package} {'is gone' if lost['gone'] else 'lacks a library that it needs'}"
        return None if package.name in TORCH else broken.inconsistent(error, package, why)
    said = error.says(r"(lib[\w.+-]{1,60}): cannot open shared object file")
    by_name = error.says("(sndfile|PortAudio) library not found")
    name = said[1] if said else f"lib{by_name[1].lower()}.so" if by_name else ""
    message = f"the system lacks {name}, which {importer or 'a compiled package'} needs"
    if name in _SYSTEM_PACKAGES:
        return PackageMissing.certain(
            message,
            Fix("install it, as on Debian and Ubuntu", f"sudo apt-get install {_SYSTEM_PACKAGES[name]}"),
            "or, without a screen, replace opencv-python with opencv-python-headless" if importer == "cv2" else None,
        )
    if not name or re.search(r"^lib(?:torch|c10|cu|nv)|-packages\S*/" + re.escape(name), f"{name} {error.words}"):
        return None  # torch's and CUDA's have rules of their own
    return PackageMissing.likely(
        message,
        "if the environment has it, put its folder, such as `$CONDA_PREFIX/lib`, on LD_LIBRARY_PATH",
        "otherwise install it with the system's package manager or conda",
    )


@on("because these package versions have conflicting dependencies", "ResolutionImpossible")
def conflicting(hit: Hit) -> Diagnosis:
    if refused := hit.case.said(_OLD_METADATA):
        return metadata_refused(refused).ranked(Standing.WEAK).explaining(text="ResolutionImpossible|conflict")
    lines = re.findall(r"(?m)^ *(The user requested \S+|\S+ \d\S* depends on .{1,80})$", hit.case.text)
    return (
        PackageVersionMismatch.certain(
            "no set of releases meets all of the requirements",
            "loosen or drop one of the pins that conflict",
            "or " + as_of("the code's"),
        )
        .noting(*lines[:3])
        .explaining(text="ResolutionImpossible|conflict")
        .ranked(Standing.WEAK)
    )


@on("Could not find a version that satisfies the requirement {name:word}=={...80}(from versions: {offered:text})")
def pin_without_a_wheel(hit: Hit) -> Diagnosis | None:
    """Where the index offers other releases, its name is right and it can be reached."""
    if hit["name"] in TORCH or not re.match(r"\d", hit["offered"]):
        return None
    return (
        NoWheelForPlatform.likely(
            f"the index has other releases of {hit['name']} for this Python and system, but not the pinned one",
            "use the Python version that the project names, which is often an older one, or loosen the pin",
        )
        .explaining(text="No matching distribution")
        .ranked(Standing.WEAK)
    )


@on("Could not find a version that satisfies the requirement {wanted:text}(from versions: {none|})")
def not_on_the_index(hit: Hit) -> Diagnosis | None:
    from torchtriage.knowledge.ecosystem import is_published

    name = re.split(r"[^\w.-]", hit["wanted"])[0]
    if not name or re.match(TORCH_FAMILY, name):
        return None
    port = "on Windows, install triton-windows instead" if name == "triton" else None
    if hit.case.said("after connection broken by", "Could not fetch URL"):
        advice = "check the network, the proxy (`HTTPS_PROXY`, `pip config list`) and the certificates"
        diagnosis: Diagnosis = DownloadFailed.likely(f"pip could not reach the index to look for `{name}`", advice)
    else:
        # A well-known package is on the index, for some system. An unknown one is as a rule a repository's.
        is_there = is_published(name) or hit.case.said("versions that require a different python")
        diagnosis = (NoWheelForPlatform if is_there else PackageMissing).likely(
            f"the index has no release of `{name}` for this Python and system",
            port,
            "if it is part of a repository, clone that and build it from source with "
            "`pip install --no-build-isolation .`",
            "otherwise check its name, whether it needs an older Python or a newer pip, or an index of its own",
        )
    return diagnosis.explaining(text="No matching distribution").ranked(Standing.WEAK)


@on(
    'You tried to install "{name:word}". The package named for PyTorch is',
    "The '{name:word}' PyPI package is deprecated, use",
)
def placeholder(hit: Hit) -> Diagnosis | None:
    """A project holds the name that people mistake for its own, with a package whose build only says so."""
    if not (real := _PLACEHOLDERS.get(hit["name"])):
        return None
    return PackageMissing.certain(
        f"`{hit['name']}` is only a placeholder: the package is called {real}",
        Fix("install that", f"python -m pip install {real}"),
        "and change the name in the requirements that ask for it",
    ).explaining(text=f"{BUILD_FAILED}|metadata|wheel")


@on(_OLD_METADATA, "'extras_require' must be a dictionary whose values")
def metadata_refused(hit: Hit) -> Diagnosis:
    """pip only warns of such a release, and then finds no other that will do. setuptools fails its build."""
    by_pip = "pip<24.1" in hit.message
    install = 'python -m pip install "pip<24.1"'
    go_back = (
        Fix("go back to a pip of its time", install)
        if by_pip
        else Fix("on Python 3.11 or older, go back to the tools of its time", f'{install} "setuptools<66" "wheel<0.40"')
    )
    tool = "pip" if by_pip else "setuptools"
    message = f"today's {tool} refuses the way in which this old release spells its requirements"
    return (
        PackageVersionMismatch.likely(message, go_back, "or take a later release of the package")
        .explaining(NoWheelForPlatform, text="metadata|subprocess|No matching")
        .ranked(Standing.WARNING if by_pip else Standing.WEAK)
    )


@on("Cannot assign type {...200} to {...200}noexcept")
def written_for_cython_0(hit: Hit) -> Diagnosis:
    fix = Fix("go back, and build with `--no-build-isolation`", 'python -m pip install "cython<3"')
    diagnosis = PackageVersionMismatch.likely("this code was written for Cython 0.29, and 3 refuses it", fix)
    return diagnosis.explaining(text="CompileError|subprocess|build")


@on(LinePattern("ResolvePackageNotFound", r"ResolvePackageNotFound:"))
def conda_lacks_builds(hit: Hit) -> Diagnosis | None:
    if not hit.case.logged(r"^ *- [\w.-]+==?[\w.]+=\w*h[0-9a-f]{7}") or hit.case.logged(r"^ *- (?:py)?torch"):
        return None
    return NoWheelForPlatform.likely(
        "the environment file pins builds that exist only for the platform on which it was exported",
        "delete each line's build string, and the packages of that platform, such as Linux's `libgcc-ng`",
    )


@on("Directory '{folder:text}' is not installable. Neither 'setup.py' nor")
def folder_not_installable(hit: Hit) -> Diagnosis:
    submodules = Fix("if it is an empty submodule, fetch it", "git submodule update --init --recursive")
    message = f"`{hit['folder']}` holds nothing to install"
    return PathMissing.likely(message, submodules, "otherwise `cd` to the project's root").ranked(Standing.WARNING)


@on("editable mode currently requires a {setup.py|setuptools}{-| }based build")
def pip_too_old(hit: Hit) -> Diagnosis:
    fix = Fix("upgrade pip", "python -m pip install --upgrade pip")
    message = "an editable install from `pyproject.toml` alone needs pip 21.3"
    return PackageVersionMismatch.certain(message, fix).explaining(text="setup.py")


@on(LinePattern("fatal error: ", r"fatal error: '?(?P<header>[\w/.+-]{1,100}\.h(?:pp)?)(?:: No such|' file not found)"))
def header_missing(hit: Hit) -> Diagnosis | None:
    if re.match(_HEADERS_WITH_RULES, hit["header"]):
        return None
    return (
        PackageMissing.likely(
            f"the build needs `{hit['header']}`, which is not on this machine",
            "install that library's development package (`-dev`), or take a wheel or conda's build of what needs it",
            "if it belongs to a submodule, fetch that: `git submodule update --init --recursive`",
        )
        .explaining(text=BUILD_FAILED)
        .ranked(Standing.WEAK)
    )


@on("The function is not implemented. Rebuild the library with Windows, GTK")
def opencv_without_windows(hit: Hit) -> Diagnosis:
    return PackageMissing.likely(
        "the installed OpenCV is a headless build, which opens no windows",
        "uninstall opencv-python-headless and reinstall opencv-python; without a screen, save the images instead",
    )


@on("Could not load libtorchcodec")
def torchcodec_not_loaded(hit: Hit) -> Diagnosis:
    """It tries a library for each FFmpeg release. One that gets as far as a symbol has found its FFmpeg."""
    match_torch = "install the torchcodec release for this torch, by the table in its README"
    if hit.case.said("undefined symbol", "libnvrtc.so{...4}: cannot open"):
        found: Diagnosis = PackageVersionMismatch.likely("torchcodec was built for another torch", match_torch)
    else:
        ffmpeg = Fix("install them", 'conda install -c conda-forge "ffmpeg<8"')
        found = PackageMissing.likely("torchcodec finds no shared libraries of FFmpeg", ffmpeg, f"else {match_torch}")
    return found.explaining(text="torchcodec|libav|shared object")


@on("OMP: Error #15: Initializing")
def two_openmp_runtimes(hit: Hit) -> Diagnosis:
    return broken.PackageBroken.likely(
        "two copies of the OpenMP runtime were loaded, as when conda's MKL meets a torch from pip",
        "install torch and NumPy from the same source; `KMP_DUPLICATE_LIB_OK=TRUE` hides it, and may change results",
    ).ranked(Standing.WEAK)


@on("{name:word}-{...100}.whl is not a supported wheel on this platform", "can't find Rust compiler")
def wheel_for_another_system(hit: Hit) -> Diagnosis | None:
    if hit["name"].endswith(TORCH):
        return None
    return NoWheelForPlatform.likely(
        "this release has no wheel for this Python and system",
        "take a release or a wheel that has one (`pip debug --verbose` lists the tags), or the project's own Python",
    ).explaining(text="build|subprocess")


@on("Package '{name:word}' requires a different Python: {python:word} not in")
def for_another_python(hit: Hit) -> Diagnosis | None:
    message = f"{hit['name']} does not install on Python {hit['python']}"
    return WrongInterpreter.certain(message, "make an environment with a Python that the message allows")
