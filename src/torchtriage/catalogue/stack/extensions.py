"""Compiled extensions that do not fit PyTorch or the GPU."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchtriage.catalogue.stack.companions import COMPANION_NAMES
from torchtriage.catalogue.stack.evidence import IMPORT_ERRORS, extension_in, running_stack, sources
from torchtriage.catalogue.stack.features import GpuLacksFeature
from torchtriage.catalogue.stack.installing import needs_old_setuptools, rebuild
from torchtriage.catalogue.stack.toolkit import ToolkitTorchMismatch
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.knowledge.architectures import read_arch_list
from torchtriage.knowledge.releases import cuda_variants
from torchtriage.knowledge.versions import dotted, is_older
from torchtriage.model.diagnosis import Advice, Diagnosis, Standing
from torchtriage.model.report import Fix
from torchtriage.model.stack import Gpu, Stack
from torchtriage.stack.builds import cuda_of
from torchtriage.stack.commands import arch_list_command
from torchtriage.stack.judgement import Part, on_stack
from torchtriage.stack.names import the_gpu


class ExtensionWrongArch(Diagnosis, id="extension-wrong-arch"):
    """A compiled extension has no code for this GPU.

    An extension is compiled for the architectures in `TORCH_CUDA_ARCH_LIST`, or for the GPU of the machine that built
    it. PyTorch's own operations work, and the extension's first kernel fails.
    Fix: Delete the extension's build folder and rebuild it with the GPU's capability in `TORCH_CUDA_ARCH_LIST`.
    """

    @classmethod
    def of(cls, name: str | None, gpus: Sequence[Gpu]) -> Diagnosis:
        return cls.likely(f"{name or 'a compiled extension'} holds no code for {the_gpu(gpus)}")

    @classmethod
    def perhaps(cls) -> Diagnosis:
        return cls.possibly("a compiled extension may have been built for another GPU")

    @classmethod
    def in_log(cls, hit: Hit, name: str | None) -> Diagnosis:
        case, told = hit.case, hit.case.facts.stack
        # Before CUDA 11, kernels from one minor version could not be launched through the runtime of another.
        builds = [told.cuda] if told.cuda else cuda_variants(told.torch or "")
        other_toolkit = told.nvcc and builds and told.nvcc not in builds and is_older(told.nvcc, "11.0")
        if other_toolkit and "invalid device function" in hit.message:
            fault = ToolkitTorchMismatch.compiled(name, told.nvcc)
            return fault.citing(*sources(case, "nvcc", "cuda")).or_else(cls.perhaps())
        how = rebuild(replace(running_stack(case), extensions=(name,) if name else ()))
        advice = f"delete the build folder, and {how or 'rebuild it with this GPU in TORCH_CUDA_ARCH_LIST'}"
        fault = cls.of(name, told.gpus).advising(advice, commands.env("list what each extension was built for"))
        return fault.citing(*sources(case, "gpus"))


class ExtensionAbiMismatch(Diagnosis, id="extension-abi-mismatch"):
    """A compiled extension was built for a different PyTorch.

    PyTorch's C++ interface changes with every release, so a binary works only with the release, and the C++ ABI, that
    it was compiled against. The usual sign is an undefined symbol in the namespaces `c10`, `at` or `torch`.
    Fix: Install the extension's wheel for this exact PyTorch, or rebuild it without the cache and without build
    isolation.
    """

    @classmethod
    def of(cls, name: str | None, torch: str | None) -> Diagnosis:
        return cls.certain(
            f"{name or 'an extension'} was compiled against another PyTorch than the installed {torch or 'one'}"
        )

    @classmethod
    def newer_cxx_runtime(cls, name: str) -> Diagnosis:
        return cls.likely(
            f"{name} was compiled for a newer C++ runtime than the `libstdc++` that gets loaded",
            "update the environment's `libstdc++` (conda's `libstdcxx-ng`), or rebuild it with an older GCC",
        )

    @classmethod
    def in_log(cls, hit: Hit, package: str | None) -> Diagnosis:
        name = re.sub(r"_\d?_?cuda$", "", package or "") or extension_in(hit)
        name = None if name and name.startswith("_") else name  # a module within some package
        safe = commands.safe_name(name).replace("_", "-")
        command = (
            f"pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation --no-binary :all: {safe}"
        )
        if needs_old_setuptools(hit.case.facts.stack):
            command = f'pip install "setuptools<70" && {command}'
        fault = cls.of(name, hit.case.facts.stack.torch).advising(
            Fix("install its wheel for this exact PyTorch, or rebuild it", command)
            if name
            else "delete its build folder and rebuild it in this environment"
        )
        return fault.explaining(ExtensionBuiltWithoutCuda, text=IMPORT_ERRORS + r"|Could not load|_C\b")


class ExtensionBuiltWithoutCuda(Diagnosis, id="extension-built-without-cuda"):
    """An extension lacks its CUDA part.

    Many `setup.py` files quietly skip their kernels when they find no GPU or no toolkit, as in `docker build` or on a
    login node. A source checkout that was never built fails the same way.
    Fix: Rebuild it with `CUDA_HOME` set and `FORCE_CUDA=1`.
    """


class DamagedLibrary(Diagnosis, id="damaged-library"):
    """A compiled library is truncated or corrupt.

    A full disk or an interrupted download or copy can leave a library cut short. Importing it then fails with "file too
    short" or "invalid ELF header", or the process dies with a bus error.
    Fix: Check the free disk space, and reinstall the package with `--force-reinstall --no-cache-dir`.
    """

    @classmethod
    def of(cls, path: str, reason: str, advice: Advice) -> Diagnosis:
        return cls.certain(f"cannot read {path}: {reason}", advice)


@on_stack[Part.EXTENSIONS]
def arch_list_misses_gpu(stack: Stack) -> Iterator[Diagnosis]:
    asked = read_arch_list(stack.arch_list or "")[0]
    if missed := [gpu for gpu in stack.gpus if asked and not any(arch.runs_on(gpu.capability) for arch in asked)]:
        listed = ";".join(dict.fromkeys(dotted(arch.capability) + arch.suffix for arch in asked))
        command = arch_list_command(stack, stack.nvcc or cuda_of(stack)) or arch_list_command(stack, None)
        message = f"TORCH_CUDA_ARCH_LIST is {listed}, so extensions get no code for {the_gpu(missed)}"
        fault = ExtensionWrongArch.certain(message, Fix("set it and rebuild", command))
        yield fault if stack.nvcc else fault.ranked(Standing.WARNING)


@on("but your GPU has capability {...10} (too new)", "hopper{/|}flash_fwd_launch_template.h:{n:int}): invalid argument")
def xformers_predates_the_gpu(hit: Hit) -> Diagnosis:
    fault = ExtensionWrongArch.in_log(hit, "xformers").advising("or upgrade xformers, or uninstall it")
    return fault.explaining(GpuLacksFeature, text="No operator found")


def _without_cuda(hit: Hit, name: str = "", what: str = "{} was built without CUDA") -> Diagnosis:
    return ExtensionBuiltWithoutCuda.certain(
        what.format(extension_in(hit) or name or "an extension"),
        "rebuild it where `nvcc` works, with `CUDA_HOME` set and `FORCE_CUDA=1`, after deleting its build folder",
    ).explaining(text=r"_C\b|No operator found|cuda")


@on(
    "implementation for device cuda:{n:int} not found",
    "not compiled with GPU",
    "not compiled with CUDA support",
    "has CUDA version 0.0",
    "Failed to load custom C++ ops. Running on CPU mode Only",
    "wasn't build with CUDA support",
    "was compiled without GPU support",
    "CUDA extension not installed",
    "requires cuda extensions",
    "not implemented for CPU ONLY build",
    "was installed without --cuda_ext",
    "Device API {gpu|cuda} is not enabled",
    "Could not run '{op:word}' with arguments from the 'CUDA' backend",
)
def no_cuda_part(hit: Hit) -> Diagnosis | None:
    is_torchs = re.search(r"Torch (?:is |was )?not compiled", hit.message, re.I)
    if is_torchs or re.match(f"aten::|quantized::|{COMPANION_NAMES}", hit["op"]):
        return None
    fault = _without_cuda(hit, hit["op"].partition("::")[0])
    fault = fault.advising("or install its build with CUDA, which often has a name or an index of its own")
    is_only_printed = "CUDA extension not installed" in hit.message and not hit.error  # GPTQ's packages go on
    return fault.ranked(Standing.WARNING).explaining(text="_cuda|kernel") if is_only_printed else fault


@on("name '_C' is not defined", "Cannot import '{...40}_C'. Please make sure")
def no_compiled_part(hit: Hit) -> Diagnosis | None:
    """torch itself lacks `_C` when it is imported again after a failed import."""
    fault = _without_cuda(hit, what="the compiled part of {} is missing")
    return None if hit.within(r"torch/__init__\.py", 1) else fault


def never_built(module: str = "") -> Diagnosis:
    """Return the diagnosis for a compiled module that is not there at all."""
    what = f"the extension `{module}`" if module else "an extension"
    with_operators = "install the mmcv with operators: `mim install mmcv-full` for 1.x, `mim install mmcv` for 2.x"
    return ExtensionBuiltWithoutCuda.likely(
        f"{what} has not been built for the interpreter that ran",
        with_operators if module.startswith("mmcv") else None,
        "compile it in its source folder, with `pip install --no-build-isolation -e .` or the project's `make.sh` or "
        "`setup.py`; that needs `nvcc`, with `CUDA_HOME` set (and without a GPU, `FORCE_CUDA=1`)",
        "for Apex, build it with `--cpp_ext` and `--cuda_ext`" if re.match("fused_|amp_C|apex", module) else None,
        "if it is installed, run from another folder than the clone, whose own copy has no binary",
    ).explaining(text=r"_C\b|compile|cuda")


@on("torch_extensions/{...120}.so: cannot open shared object file")
def build_left_nothing(hit: Hit) -> Diagnosis:
    """This is an echo where the build's own error is shown."""
    return ExtensionBuiltWithoutCuda.likely(
        "an extension that is compiled at its first use left no library: its build failed, here or in another process",
        "delete its folder in `torch_extensions` and run one process, to see the compiler's error; the build needs "
        "ninja, g++ and an nvcc of torch's CUDA",
    ).ranked(Standing.FALLBACK)


@on("ops were compiled and installed with a different version than what is being used")
def ops_for_another_torch(hit: Hit) -> Diagnosis:
    return ExtensionAbiMismatch.in_log(hit, "deepspeed")


@on("Cannot load Graphbolt C++ library", "Cannot find DGL C++ {graphbolt|sparse} library")
def no_binary_for_release(hit: Hit) -> Diagnosis | None:
    if hit.is_warning:
        return skips_its_binary(hit)
    return ExtensionAbiMismatch.in_log(hit, extension_in(hit)).noting(_why_skipped(hit))


@on(
    "xFormers can't load C++/CUDA extensions. xFormers was built for:{?} PyTorch {built:text} with CUDA",
    "Skipping import of cpp extensions due to incompatible torch version",
)
def skips_its_binary(hit: Hit) -> Diagnosis | None:
    if hit.case.facts.stack.cuda == "cpu":
        return None  # a CPU build of torch is the thing to change
    fault = ExtensionAbiMismatch.in_log(hit, (extension_in(hit) or "").lower()).noting(_why_skipped(hit))
    return fault.ranked(Standing.WARNING).explaining(GpuLacksFeature, text=r"No operator found|xformers")


def _why_skipped(hit: Hit) -> str:
    return f"it was built for PyTorch {hit['built']}" if hit["built"] else "it has no binary for this release"
