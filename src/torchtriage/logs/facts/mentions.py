"""The ways in which people and tools state a version, from the most to the least trustworthy."""

from dataclasses import dataclass

from torchtriage.knowledge.packages import BUILD_SUFFIX, EXTENSIONS

TOOL, PATH, PROSE, HINT = 4, 3, 2, 1


@dataclass(frozen=True)
class Mention:
    field: str
    trust: int
    literal: str
    """The pattern is tried only on a text that holds this, or one of these if it has a `|`."""
    pattern: str
    """Matched without regard to case. The first group is the value, unless `value` is given."""
    value: str | None = None


_GAP = r"""[ \t'"`*:=|(\[]{0,40}"""
_SAYS = (
    r"""[ \t'"`*_.-]{0,3}(?:\(e\.g\.[^)]{0,12}\)|\((?:gpu|cpu)\??\)|version|ver\b|_|的|版本|号|为|是|用|is\b"""
    r"""|was\b|here\b|gpu\b"""
    r"""|バージョン|は|[ \t'"`*:=?(-]){0,40}v?"""
)
_RELEASE = r"(\d\.\d{1,2}(?:\.\d{1,2})?(?:a0|\.dev\d{8}|\.post\d)?)(?![\d]|\.\d)"
_TAGGED = r"(\d\.\d{1,2}(?:\.\d{1,2})?(?:\+(?:cu\d{2,3}|cpu))?)(?!\d)"
_CUDA = r"(\d{1,2}\.\d)(?!\d)"
_MAC = r"\bmacOSX?[ _-][\d._]{1,10}[ (_-]{1,2}"
_PLACEHOLDER = r"pytorch-1\.0\.2\.tar"  # what `pip install pytorch` downloads
_TORCH = r"(?<![a-z0-9])(?<![a-z][-_])(?:lib|py)?torc?h"

MENTIONS = (
    Mention("torch", TOOL, "(you have", rf"with CUDA \w{{1,5}} \(you have {_RELEASE}"),
    Mention("torch", TOOL, "pytorch version", rf"^\W{{0,4}}PyTorch version{_GAP}{_RELEASE}"),
    Mention("torch", TOOL, "__version__", rf"torch\.__version__\)?[\s'\":=>]{{0,12}}{_RELEASE}"),
    Mention("torch", TOOL, "torch", rf"^(?:\[(?:pip3?|conda)\] )?(?:py)?torch(?:==| {{2,80}}| \(){_RELEASE}"),
    Mention("torch", TOOL, "name: torch", rf"Name: torch\nVersion: {_RELEASE}"),
    Mention("torch", PATH, "torch-", rf"[/\\ ]torch-{_RELEASE}(?:[+-]|%2B|\.dist-info)"),
    Mention("torch", PROSE, "tor", rf"(?!{_PLACEHOLDER}){_TORCH}{_SAYS}{_RELEASE}"),
    Mention("torch", HINT, "torch", r"[a-z][-_](?:py)?torch[-_:]?(\d\.\d{1,2}(?:\.\d)?)(?!\d)"),
    Mention("cuda", TOOL, "(you have", r"with CUDA \w{1,5} \(you have [\d.]{3,8}\+(cu\d{2,3}|cpu)"),
    Mention("cuda", TOOL, "cuda used to build", rf"CUDA used to build PyTorch{_GAP}{_CUDA}"),
    Mention("cuda", TOOL, "cuda used to build", rf"CUDA used to build PyTorch{_GAP}None", "cpu"),
    Mention("cuda", TOOL, "torch.version.cuda", rf"torch\.version\.cuda\)?(?:[\s'\":=>]|is){{0,12}}{_CUDA}"),
    Mention("cuda", TOOL, "not compiled with cuda", r"Torch not compiled with CUDA enabled(?!\")", "cpu"),
    Mention("cuda", TOOL, "compile", rf"(?:used to compile\sPyTorch \(|torch was compiled with (?:cuda )?){_CUDA}"),
    Mention("cuda", TOOL, "compiled with", rf"PyTorch (?:has|was compiled with) CUDA (?:Version=|version )?{_CUDA}"),
    Mention("cuda", TOOL, "cuda runtime", rf"- CUDA Runtime {_CUDA}"),
    Mention("cuda", TOOL, "_cu|py2|py3", rf"py\d\.?\d{{1,2}}_{{1,2}}(?:cuda|cu){_CUDA}"),
    Mention("cuda", TOOL, "_cu|py2|py3", r"py\d\.?\d{1,2}_{1,2}(?:cuda|cu)?(\d{2,3})[._]\S{0,20}(?:cudnn|_\d\.\d)"),
    Mention("cuda", TOOL, "cpu", r"\bpytorch +[\d.]{3,8} +(?:py\d\.?\d{1,2}_cpu|cpu_)|^(?:\[conda\] )?cpuonly ", "cpu"),
    Mention(
        "cuda", TOOL, "+c", rf"{_TORCH}(?!vision|audio)[^\n+]{{0,40}}?(?<!vision)\d\+(cu\d{{2,3}}|cpu)\b(?! with CUDA)"
    ),
    Mention("cuda", PATH, "%2bc", r"torch-[\d.]{3,8}%2B(cu\d{2,3}|cpu)"),
    Mention("cuda", PATH, "-cuda", rf"pytorch:[\d.]{{3,8}}-cuda{_CUDA}"),
    Mention("cuda", PATH, "pytorch-cuda", rf"pytorch-cuda{_GAP}{_CUDA}"),
    Mention("cuda", PROSE, "cudatoolkit", rf"cudatoolkit{_SAYS}{_CUDA}"),
    Mention(
        "cuda", PROSE, "torch", rf"torch(?:'s|里的|的|中的|\.|[ _](?:built with|build|for))?[ _]?cuda{_SAYS}{_CUDA}"
    ),
    Mention("cuda", PROSE, "whl/", r"whl/(?:nightly/)?(cu\d{2,3})"),
    Mention("cuda", PROSE, "nvidia-cuda-runtime", rf"nvidia-cuda-runtime(?:-cu\d\d)?{_GAP}{_CUDA}"),
    Mention("cuda", HINT, "cu8|cu9|cu1", r"(?<![a-z_])(cu(?:[89]\d|1\d\d))\b"),
    Mention("nvcc", TOOL + 1, "nvcc", rf"cuda(?:[-_]|\\{{1,2}}v){_CUDA}[/\\]{{1,2}}bin[/\\]{{1,2}}nvcc"),
    Mention("nvcc", TOOL, "compilation tools", rf"Cuda compilation tools, release {_CUDA}"),
    Mention("nvcc", TOOL, "cuda version", rf"(?:detected CUDA version \(|Installed CUDA version ){_CUDA}"),
    Mention("nvcc", TOOL, "cuda ", rf"(?:CUDA runtime version|CUDA compiler){_GAP}(?:CUDA )?{_CUDA}"),
    Mention("nvcc", PATH, "cuda", rf"(?:/usr/local/cuda-|CUDA\\{{1,2}}v){_CUDA}"),
    Mention("nvcc", PROSE, "nvcc", rf"nvcc(?: -V| --version)?(?: says| shows| reports)?{_SAYS}{_CUDA}"),
    Mention("nvcc", PROSE, "toolkit", rf"cuda toolkit{_SAYS}{_CUDA}"),
    Mention("driver_cuda", TOOL, "driver version", rf"Driver Version: [\d.]{{3,12}}\s{{1,40}}CUDA Version: {_CUDA}"),
    Mention("driver_cuda", TOOL, "umd version", rf"CUDA UMD Version{_GAP}{_CUDA}"),
    Mention("driver_cuda", TOOL, "found version", r"too old\s\(found\sversion\s(\d{4,5})"),
    Mention("driver_cuda", PROSE, "nvidia-smi", rf"nvidia-smi (?:says|shows|reports)[^\n.]{{0,20}}cuda{_SAYS}{_CUDA}"),
    Mention("driver", TOOL, "driver version|kmd", rf"(?:driver|KMD) version{_GAP}([2-9]\d\d\.\d{{2,3}}(?:\.\d\d)?)"),
    Mention("driver", TOOL, "nvidia-smi", r"NVIDIA-SMI ([2-9]\d\d\.\d{2,3}(?:\.\d\d)?)"),
    Mention("driver", PROSE, "driver|驱动", rf"(?:driver|驱动){_SAYS}([3-9]\d\d(?:\.\d{{2,3}}){{0,2}})(?!\d)"),
    Mention(
        "loose_cuda", PROSE, "cuda", rf"(?<![a-z/])cuda(?:/cudnn)?{_SAYS}((?:[89]|1[0-4])(?:\.\d)?)(?![\d)'!]|\.[\dx])"
    ),
    Mention("loose_cuda", PROSE, "cuda", rf"(?<![a-z/])cuda(?:/cudnn)?{_SAYS}((?:[789]|1[0-4])\.\d)(?!\d)"),
    Mention("torchvision", PROSE, "torchvision", rf"torchvision(?:\.__version__)?{_SAYS}{_TAGGED}"),
    Mention("torchaudio", PROSE, "torchaudio", rf"torchaudio(?:\.__version__)?{_SAYS}{_TAGGED}"),
    Mention("numpy", TOOL, "cannot be run in", rf"cannot be run in\sNumPy {_RELEASE}"),
    Mention("numpy", PROSE, "numpy", rf"(?<![\w-])numpy{_SAYS}(\d\.\d{{1,2}}\.\d{{1,2}}|1\.\d\d)"),
    Mention("python", TOOL + 1, "3.14.1", rf"Python version{_GAP}(3\.14\.1)\b"),  # the one patch release that matters
    Mention("python", TOOL, "python version", rf"Python version{_GAP}([23]\.\d{{1,2}})"),
    Mention("python", TOOL, "python", r"[/\\]python([23]\.\d{1,2})[/\\]"),
    Mention("python", PATH, "python3", r"[/\\]Python(3\d{1,2})(?:-32)?[/\\]"),
    Mention("python", PROSE, "python", rf"python{_SAYS}([23]\.\d{{1,2}})(?!\d)"),
    Mention("python", HINT, "cp3|cpython-", r"(?:\bcp|cpython-)(3\d{1,2})m?-"),
    Mention("gcc", TOOL, "gcc version", r"GCC version: \([^)\n]{0,80}\) (\d{1,2}\.\d)"),
    Mention("gcc", PROSE, "gcc|g++", rf"(?<![\[\w])(?:gcc|g\+\+){_SAYS}(\d{{1,2}}(?:\.\d)?)(?!\d)"),
    Mention("os", TOOL, "site-packages", r"\\lib\\{1,2}site-packages\\", "windows"),
    Mention(
        "os", TOOL, "-packages/", r"/(?:home|usr|opt|root|content)/[^\n\"]{0,200}?(?<!homebrew)-packages/", "linux"
    ),
    Mention(
        "os",
        TOOL + 1,
        "/users/|/opt/homebrew|/library/|macosx_",
        r"(?<![\w:])/(?:Users|opt/homebrew|Library/Frameworks)/|macosx_\d",
        "macos",
    ),
    Mention("os", PATH, ":\\", r"\b[A-Z]:\\{1,2}\w|win_amd64|WinError", "windows"),
    Mention(
        "os",
        PROSE,
        "ubuntu|linux|centos|debian|wsl|colab",
        r"\b(?:ubuntu|linux|centos|debian|wsl2?|colab)(?![a-z])(?!\))",
        "linux",
    ),
    Mention("os", PROSE, "win", r"\b(?:windows|win ?(?:7|10|11))(?![a-z])", "windows"),
    Mention("os", PROSE, "mac", r"\b(?:macos|macbook|mac os|(?:my|a|on) mac)\b", "macos"),
    Mention("machine", TOOL, "aarch64", r"(?:linux[-_]|\(|with-|generic-)aarch64|aarch64-linux", "aarch64"),
    Mention("machine", TOOL, "arm64", rf"{_MAC}arm64", "aarch64"),
    Mention("machine", TOOL, "x86_64", rf"{_MAC}x86_64", "x86_64"),
    Mention("machine", PROSE, "intel", r"\bIntel(?:-based)? Mac", "x86_64"),
    Mention("glibc", TOOL, "glibc", r"(?:Libc version: glibc-|-with-glibc)(2\.(?!10\b)\d\d)"),  # conda's 3.8 says 2.10
    Mention("glibc", PROSE, "centos|rhel", r"\b(?:CentOS(?: Linux)?(?: release)?|RHEL) ?7\b", "2.17"),
    Mention("vendor", TOOL, "xpu", r"\d\+xpu\b", "intel"),
    Mention("vendor", TOOL, "rocm", r"\+rocm\d|ROCM used to build PyTorch: \d", "rocm"),
    Mention("vendor", TOOL, "hip", r"\bHIP (?:error|out of memory)|hipError", "rocm"),
    Mention("vendor", PROSE, "jet", r"\b(?:jetson|jetpack)\b", "jetson"),
    Mention("vendor", TOOL, "nvcr.io|.nv", r"nvcr\.io/nvidia/pytorch|\.nv\d\d\.\d", "ngc"),
    Mention("batch_size", PROSE, "batch", rf"(?<![a-z])batch[ _-]?size{_SAYS}(?:of |to )?(\d{{1,6}})(?![\d.]\d|\d)"),
    Mention("gpu_count", TOOL, "device_count", r"device_count\(\)\)?[\s:=]{1,8}(\d{1,3})L?\b"),
    Mention("gpu_count", PATH, "nproc", r"nproc[-_]per[-_]node[= ](\d{1,3})"),
    Mention("gpu_count", PROSE, "gpus", r"\b(\d{1,3}) ?GPUs\b"),
)

EXTENSION_VERSION = (
    rf"(?<![\w-])((?:{EXTENSIONS}|triton|torchtext){BUILD_SUFFIX})"
    rf"{_SAYS}(\d{{1,2}}\.\d{{1,2}}(?:\.\d{{1,3}})?)"
)
