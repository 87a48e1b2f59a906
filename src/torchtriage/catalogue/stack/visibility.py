"""Which GPUs a process can see."""

from collections.abc import Iterator

from torchtriage.catalogue.stack.evidence import in_container
from torchtriage.engine import commands
from torchtriage.engine.case import Case, Hit
from torchtriage.engine.rules import on
from torchtriage.knowledge import toolkits
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.report import Fix
from torchtriage.model.stack import Stack
from torchtriage.stack import drivers
from torchtriage.stack.builds import distinct_gpus
from torchtriage.stack.judgement import Part, on_stack
from torchtriage.stack.names import gpu_label

FABRIC_NOT_READY = ("system not yet initialized", "cudaErrorSystemNotReady", "CUDA_ERROR_SYSTEM_NOT_READY")
_FABRIC = "nvidia-fabricmanager"
_HIDING = r"""CUDA_VISIBLE_DEVICES["'\]]{0,2} ?[=:] ?["']?(?:(-?[1-9][\d,]{0,20})|["'](?!\w))"""


class NoGpuVisible(Diagnosis, id="no-gpu-visible"):
    """The process can see no GPU.

    The driver is not installed or not loaded, the container or job was started without a GPU, or `CUDA_VISIBLE_DEVICES`
    names none that exists. On a machine with NVSwitches, error 802 means that Fabric Manager is not running.
    Fix: Run `nvidia-smi` where the program runs. If that works, check `CUDA_VISIBLE_DEVICES`; if not, install the
    driver or start the container with `--gpus all`.
    """

    @classmethod
    def hidden(cls, stack: Stack, value: str) -> Diagnosis:
        return cls.certain(f"CUDA_VISIBLE_DEVICES is set to {value or 'nothing'}, which hides every GPU", _unset(stack))

    @classmethod
    def unreachable(cls, contained: bool, scheduled: bool = False) -> Diagnosis:
        if contained:
            return cls.certain(
                "this container has no access to a GPU",
                "start it with `--gpus all` (Apptainer: `--nv`; Compose: a device reservation), on a host that has "
                "the NVIDIA Container Toolkit; `docker build` never has a GPU",
            )
        advice = "request a GPU for the job, as with `--gres=gpu:1`" if scheduled else None
        check = "check that `nvidia-smi` works where the program runs"
        return cls.certain("the process can reach no NVIDIA driver or GPU", advice or check)

    @classmethod
    def in_log(cls, case: Case) -> Diagnosis:
        if case.said(*FABRIC_NOT_READY):
            return cls.likely(
                "CUDA waits for Fabric Manager, which a machine with NVSwitches needs although `nvidia-smi` works",
                Fix("install it in the driver's exact version, and start it", f"sudo systemctl restart {_FABRIC}"),
                Fix("if it does not stay up, see why, or move the job to another node", f"journalctl -u {_FABRIC}"),
            )
        if case.facts.stack.vendor == "rocm" or case.said("No HIP GPUs are available"):
            return cls.likely(
                "this ROCm build of PyTorch can reach no AMD GPU",
                "check `rocminfo`: the user has to be in the groups `render` and `video`, and a container needs "
                "`--device /dev/kfd --device /dev/dri`",
                "on an NVIDIA GPU, install a CUDA build instead",
            )
        on_the_cpu = "on a machine without a GPU, choose the device `cpu`"
        if hiding := case.logged(_HIDING):
            diagnosis = cls.hidden(case.facts.stack, hiding[1])
        else:
            diagnosis = cls.unreachable(in_container(case), scheduled=bool(case.logged(r"slurm|sbatch|\bsrun")))
        return diagnosis.advising(commands.env("check the build, the driver and CUDA_VISIBLE_DEVICES"), on_the_cpu)

    @staticmethod
    def is_indicated(case: Case) -> bool:
        """Return whether the log gives a reason why a process would see no GPU."""
        return bool(case.logged(_HIDING) or in_container(case) or case.reported("no gpu|colab"))


class InvalidDeviceOrdinal(Diagnosis, id="invalid-device-ordinal"):
    """The code names a GPU that the process does not have.

    Visible GPUs are numbered from 0 whatever `CUDA_VISIBLE_DEVICES` says. A fixed index, or more processes than GPUs,
    asks for one past the end.
    Fix: Keep indices, `device_ids` and `--nproc-per-node` within `torch.cuda.device_count()`.
    """

    @classmethod
    def in_log(cls, hit: Hit) -> Diagnosis:
        count = hit.case.mentions(r"device_count\(\)\)?[\s:=]{1,8}(\d{1,3})")
        advice = (
            "visible GPUs are numbered from 0 whatever CUDA_VISIBLE_DEVICES says: "
            "use an index below `torch.cuda.device_count()`"
        )
        if hit.within(r"set_device\(.*rank") or hit.case.logged(r"nproc[-_]per[-_]node"):
            advice = (
                "start no more processes on a node than it has visible GPUs (`--nproc-per-node`), "
                "and index by the local rank"
            )
        elif hit.within(r"device_ids"):
            advice = "leave `device_ids` out, so that DataParallel uses the GPUs that are there"
        named = "`map_location`" if "map_location" in hit.code else "the code"
        seen = f" ({count[1]} can be seen)" if count else ""
        return cls.certain(f"{named} asks for a GPU index that this process does not have{seen}", advice)

    @classmethod
    def listed(cls, stack: Stack, entry: str) -> Diagnosis:
        message = f"CUDA_VISIBLE_DEVICES names {entry!r}, which is no GPU here, so CUDA ignores it and all that follow"
        return cls.certain(message, _unset(stack)).ranked(Standing.WARNING)


class MisspelledVariable(Diagnosis, id="misspelled-variable"):
    """An environment variable is one or two letters away from one that CUDA or PyTorch reads.

    Nothing checks the names of environment variables, so `CUDA_VISIBLE_DEVICE` or `TORH_CUDA_ARCH_LIST` is silently
    ignored, and the program runs or builds with the default. It is reported as a warning.
    Fix: Correct the name where it is set. If it was meant for a build, build again.
    """


def _unset(stack: Stack) -> Fix:
    command = "set CUDA_VISIBLE_DEVICES=" if stack.os == "windows" else "unset CUDA_VISIBLE_DEVICES"
    return Fix("list only GPUs that exist (the first is 0), or remove the variable", command)


@on_stack[Part.GPUS]
def dropped_by_driver(stack: Stack) -> Iterator[Diagnosis]:
    for gpu in distinct_gpus(stack):
        if (branches := toolkits.last_driver_branch(gpu.capability)) and drivers.has_dropped(stack, gpu):
            message = f"driver {stack.driver} no longer supports the {gpu_label(gpu)}"
            yield NoGpuVisible.likely(message, f"install a driver of the {branches[0]} branch, the last for this GPU")


@on("list index out of range")
def no_gpu_to_wrap(hit: Hit) -> Diagnosis | None:
    """DataParallel takes the first of the GPUs that it found."""
    return NoGpuVisible.in_log(hit.case).hedged() if hit.within(r"output_device = device_ids\[0\]", 1) else None
