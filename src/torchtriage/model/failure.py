"""An exception, as a log, a run or the interpreter shows it. Field names are the keys of a run's records."""

import re
from dataclasses import dataclass, field
from typing import Literal

Shape = tuple[int, ...]
FaultKind = Literal[
    "device-mismatch", "generator-mismatch", "cpu-collective", "on-host", "device-ordinal", "no-gpu", "forked",
    "no-kernel", "rnn-state-layout", "rnn-eval-backward", "autocast", "mixed-dtypes", "out-of-memory",
    "no-attention-kernel", "kernel-input", "cannot-trace", "recompile-limit",
    "label", "token", "index", "probability", "weight", "assertion",
    "gather", "collective-mismatch", "duplicate-gpu", "peer-lost", "nccl-refusal", "nondeterministic",
    "event-devices", "waits-in-capture", "unbound-gpu",
    "cannot-emulate", "internal",
]  # fmt: skip
"""What the virtual GPUs know an error to mean. They name it in `runtime.gpu.errors.fault`."""

_INSTALLED = re.compile(r"(?:site|dist)-packages/([\w.-]+)")
_PYTHON_ITSELF = re.compile(r"/lib(?:64)?/python[\d.]*/|/Lib/|/lib/(?:multiprocessing/|runpy|pickle|threading)|pydev")
_TORCH_TREE = re.compile(r"(?:^|/)torch/(?:nn|cuda|utils|autograd|distributed|optim|amp|jit|_\w+|serialization|tensor)")


@dataclass(frozen=True)
class Frame:
    """A line of code, in a traceback or wherever a run noted it. Columns count as in `Location`."""

    file: str
    line: int | None
    function: str = ""
    source: str = ""
    column: int | None = None
    end_column: int | None = None

    @property
    def code(self) -> str:
        return self.source.strip()

    @property
    def path(self) -> str:
        return self.file.replace("\\\\", "/").replace("\\", "/")

    @property
    def package(self) -> str | None:
        """The installed package that holds the file, "python" for the standard library, None for the user's code."""
        if installed := _INSTALLED.search(self.path):
            return re.split(r"[-.]", installed[1])[0]
        if self.file.endswith((".pyx", ".pxi", ".pxd")) and (source := re.match(r"(?:src/)?(\w+)[/.]", self.path)):
            return source[1]  # Cython keeps the path within the package's source
        if self.file.startswith("<__array_function__"):
            return "numpy"
        if _TORCH_TREE.search(self.path):
            return "torch"
        if self.file.startswith(("<frozen", "<string>")) or _PYTHON_ITSELF.search(self.path):
            return "python"
        return None

    @property
    def is_entry_point(self) -> bool:
        """Whether this is the stub that pip writes for a package's command."""
        return bool(re.search(r"/bin/[\w-]+$|\.exe/__main__\.py$|/Scripts/[\w-]+-script\.py$", self.path))


@dataclass(frozen=True)
class Member:
    """How a module holds a tensor."""

    path: str
    role: Literal["parameter", "buffer", "attribute"]
    container: str | None = None
    """The plain list or dict that hides it from `Module.to`."""
    derived: bool = False
    """The tensor was only computed from this one."""
    model_on_gpu: bool = False


@dataclass(frozen=True)
class Swallowed:
    """The exception that kept a transfer from happening."""

    site: Frame
    type: str
    message: str


@dataclass(frozen=True)
class Operand:
    shape: Shape
    dtype: str
    device: str
    origin: Frame | None = None
    """Where it, or the tensor that it was computed from, was made or last moved."""
    name: str | None = None
    derived: bool = False
    """It was only computed from the variable `name`."""
    member: Member | None = None
    discarded: Frame | None = None
    """A transfer of it whose result was not kept."""
    swallowed: Swallowed | None = None


@dataclass(frozen=True)
class Reshape:
    """A `squeeze` that may have dropped a batch of one, a `view` that assumed a batch size ("regroup"), or a gather
    along a dimension that is not the batch ("misjoin")."""

    kind: Literal["squeeze", "regroup", "misjoin"]
    before: Shape
    after: Shape
    device: str
    site: Frame | None = None
    otherwise: Shape | None = None
    """What the same `squeeze` gave for another batch, where that had more dimensions."""
    reached: bool = False
    """Whether its result flowed into the failure."""


@dataclass(frozen=True)
class Batch:
    """The leading size that a model or a transfer was given: the first time, and last."""

    usual: int
    size: int


@dataclass(frozen=True)
class Scattered:
    name: str
    shape: Shape
    chunks: tuple[int, ...]

    @property
    def sums(self) -> str:
        """Such as "2 + 1"."""
        return " + ".join(map(str, self.chunks))


@dataclass(frozen=True)
class Split:
    """How DataParallel last divided its arguments."""

    gpus: int
    dim: int
    arguments: tuple[Scattered, ...]
    site: Frame | None = None

    @property
    def shares(self) -> tuple[int, ...]:
        """Each replica's part of the batch, going by the first argument."""
        return self.arguments[0].chunks if self.arguments else ()

    @property
    def replicas(self) -> int:
        return max((len(argument.chunks) for argument in self.arguments), default=0)


@dataclass(frozen=True)
class Lost:
    """An attribute that a DataParallel replica set on itself, so that the model never got it."""

    name: str
    site: Frame


@dataclass(frozen=True)
class Collective:
    """A rank's call. `call` is empty for a rank that made none."""

    rank: int
    call: str
    signature: str = ""
    by: str = ""
    """What made the call, when the user's line does not show it."""
    site: Frame | None = None
    channel: str = ""
    number: int = 0
    """Its position among the calls of its group."""
    finished: bool = False
    """The rank has ended since."""


@dataclass(frozen=True)
class Failure:
    type: str
    """As Python prints it, with its module. Empty for a traceback that ends before its exception."""
    message: str
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    chained_to: "Failure | None" = field(default=None, compare=False, repr=False)
    """The exception that was being handled when this one was raised."""
    ignored: bool = False
    """Python reported it and went on, as it does for destructors."""

    # Its place in a `Log`, as indexes of `lines`: its traceback's start, its own line, and its message's end.
    start: int = 0
    at: int = 0
    end: int = 0

    # Only a run on virtual GPUs knows the rest.
    id: str = ""
    """The same in every record of one exception, in whatever process."""
    time: float = 0.0
    fatal: bool = False
    """It ended a process."""
    kind: FaultKind | None = None
    stack: tuple[Frame, ...] = ()
    """The user's lines that led to it, outermost first, with those of the process that a worker passed it to."""
    packages: tuple[str, ...] = ()
    """Those in the traceback, innermost first. The user's code is ""."""
    native: bool = False
    """It came from compiled code or the interpreter, and not from a `raise` statement."""
    rank: int | None = None
    replica: str | None = None
    """The device of the DataParallel replica that raised it."""
    operation: str | None = None
    operands: tuple[Operand, ...] = ()
    numbers: tuple[int, ...] = ()
    """The operation's integer arguments."""
    culprits: tuple[Operand, ...] = ()
    """The tensors at fault, with their names."""
    variables: tuple[Operand, ...] = ()
    """The tensors that the failing line mentions."""
    not_finite: tuple[str, ...] = ()
    value: int | float | None = None
    limit: int | None = None
    feature: str | None = None
    reason: str | None = None
    """Why a kernel or the compiler refused, where its message does not say."""
    forward: Frame | None = None
    """The line that made the autograd node which failed."""
    traced: Frame | None = None
    """The line that `torch.compile` had reached."""
    reshape: Reshape | None = None
    batches: tuple[Batch, ...] = ()
    """The latest first."""
    batch_constants: tuple[int, ...] = ()
    split: Split | None = None
    lost: tuple[Lost, ...] = ()
    calls: tuple[Collective, ...] = ()

    @property
    def site(self) -> Frame | None:
        return self.stack[-1] if self.stack else None

    @property
    def recorded(self) -> bool:
        """Whether a run on virtual GPUs saw it, so that what its fields leave out did not happen."""
        return bool(self.id)

    @property
    def name(self) -> str:
        """The type without its module."""
        return self.type.rpartition(".")[2]

    @property
    def opening(self) -> str:
        """The start of the message, where an error says what is wrong. A dump of data or a config may follow."""
        return self.message[:400]

    @property
    def headline(self) -> str:
        """The name, and the first line of the message."""
        first = self.message.strip().partition("\n")[0]
        return f"{self.name}: {first}" if first else self.name

    @property
    def tensors(self) -> tuple[Operand, ...]:
        """The failing operation's, or else those that the failing line mentions."""
        return self.operands or self.variables

    @property
    def stated_numbers(self) -> set[int]:
        """The whole numbers in the message."""
        return {int(number) for number in re.findall(r"\d{1,12}", self.message)}

    def passed_through(self, place: str) -> bool:
        """Return whether a frame's path, function or code holds this text."""
        return any(place in f"{frame.path} {frame.function} {frame.code}" for frame in self.frames)
