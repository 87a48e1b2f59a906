"""A file that `torch.load` cannot read."""

import re

from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.report import Fix

SAVED_ON_ANOTHER_DEVICE = (
    "to deserialize object on {a CUDA device|CUDA device|a MPS device}",
    "don't know how to restore data location",
)
_IN_TORCH_LOAD = r"torch/serialization\.py|torch\.load\("
_OF_WEIGHTS = r"torch\.load|serialization\.py|checkpoint|\.(?:pth?|ckpt)\b|pre-?trained|weights"
# What a file starts with, when it is something else under a checkpoint's name.
_IMPOSTORS = {
    "v": "a Git LFS pointer",
    "<": "a web page",
    "{": "a JSON reply",
    "\x1f": "a gzip archive",
    "E": "an error message",
    "\n": "text",
    "\r": "text",
}


class CheckpointNeedsMapLocation(Diagnosis, id="checkpoint-needs-map-location"):
    """The checkpoint was saved on a device that is not here.

    `torch.load` puts each tensor back on the device that it came from.
    Fix: Pass `map_location="cpu"`.
    """

    @classmethod
    def on_loading(cls, hit: Hit) -> "CheckpointNeedsMapLocation":
        """Return the diagnosis for an error about a missing device, raised under `torch.load`."""
        no_gpu = "is_available" in hit.message
        return cls.certain(
            "the checkpoint's tensors were saved on a device that this process does not have",
            "load it with `torch.load(path, map_location='cpu')`",
            commands.env("if this machine has a GPU, see why PyTorch does not") if no_gpu else None,
        )


class CheckpointWeightsOnly(Diagnosis, id="checkpoint-weights-only"):
    """`torch.load` refuses objects other than weights.

    Since 2.6, `weights_only` is on by default, because unpickling other objects can run any code.
    Fix: Allow the classes with `torch.serialization.add_safe_globals`. Pass `weights_only=False` only for a file that
    you trust.
    """


class CheckpointCorrupt(Diagnosis, id="checkpoint-corrupt"):
    """The file is not a whole checkpoint.

    A download or a save was cut short, or the file is a Git LFS pointer or an error page under a checkpoint's name.
    Fix: Check the file's size and first bytes, and fetch it again.
    """

    of_any_framework = True


class CheckpointNewerFormat(Diagnosis, id="checkpoint-newer-format"):
    """The file comes from a later PyTorch.

    Since 1.6, `torch.save` writes zip archives, which earlier releases cannot read. TorchScript files also carry a
    format version.
    Fix: Upgrade PyTorch, or save again with `_use_new_zipfile_serialization=False`.
    """


def _is_loading(hit: Hit) -> bool:
    if hit.frames:
        return hit.within(rf"{_IN_TORCH_LOAD}|jit/_serialization|torch/storage\.py:_load_from")
    return bool(hit.case.mentions(_OF_WEIGHTS))


@on(
    "Unsupported global: GLOBAL {name:word}",
    "Weights only load failed",
    "WeightsUnpickler error",
    "with TorchScript archives passed to",
    "with files saved in the legacy .tar format",
)
def weights_only(hit: Hit) -> Diagnosis:
    operand = hit.case.said("Unsupported operand {code:int}")
    code = operand.number("code") if operand else None
    # Opcodes from 0x80 on belong to pickle protocols that the safe loader lacks; below, the file is no pickle at all.
    if operand and code is not None and 0 <= code < 128 and chr(code) not in "(]}cI":
        return _not_a_checkpoint(chr(code)).citing(operand.evidence()).noting("`weights_only=False` would not help")
    name = commands.safe_name(hit["name"], "")
    return CheckpointWeightsOnly.certain(
        f"since PyTorch 2.6, `torch.load` refuses objects other than weights{f', here `{name}`' if name else ''}",
        f"allow it: `torch.serialization.add_safe_globals([{name}])`" if name else None,
        "pass `weights_only=False` only if you trust the file: it can run any code",
    )


@on("invalid load key, '{key:text}'.", "invalid load key")
def not_a_pickle(hit: Hit) -> Diagnosis | None:
    is_other = hit.frames or (not hit.case.may_be_torch and hit.case.mentions(r"pickle\.load"))
    # Weights also come as plain pickles, and a paste may lack the frames of `torch.load`.
    if is_other and not (_is_loading(hit) or hit.within("model") or hit.case.logged(_OF_WEIGHTS)):
        return None
    key = re.search(r"load key, .(\\x\w\w|\\[nr]|.)", hit.message)
    return _not_a_checkpoint(key[1].encode().decode("unicode_escape", "ignore") if key and key[1] != "\\" else "")


def _not_a_checkpoint(first_byte: str) -> Diagnosis:
    impostor = _IMPOSTORS.get(first_byte)
    return CheckpointCorrupt.certain(
        f"the file is not a checkpoint{f': it starts like {impostor}' if impostor else ''}",
        Fix("fetch the real file", "git lfs pull") if first_byte == "v" else "check its size and download it again",
    )


@on("cloned a repository without having git-lfs installed")
def lfs_pointer(hit: Hit) -> Diagnosis:
    return _not_a_checkpoint("v")


@on("filename 'storages' not found")
def tar_archive(hit: Hit) -> Diagnosis:
    return CheckpointCorrupt.likely("the file is a tar archive, not a checkpoint", "unpack it first")


@on(
    "PytorchStreamReader failed {reading|locating}",
    "failed finding central directory",
    "unexpected EOF{, expected|. The file might be corrupted}",
    "storage has wrong {|byte }size",
    "Invalid magic number; corrupt file",
    "Error while deserializing header",
    "file in archive is not in a subdirectory",
    "invalid hash value (expected",
)
def damaged(hit: Hit) -> Diagnosis | None:
    if re.search(r"constants\.pkl|file \.data/", hit.message):
        return None  # an intact file from `torch.save`, given to `torch.jit.load`
    return CheckpointCorrupt.certain(
        "the checkpoint file is incomplete or damaged",
        "compare its size with the original, delete it and download it again; if you saved it, check for a full "
        "disk or several ranks writing one file",
    )


@on(
    "Ran out of input",
    "pickle data was truncated",
    "[Errno 22] Invalid argument",
    "File is not a zip file",
    "could not find MARK",
    "unpickling stack underflow",
    "EOFError",
)
def damaged_if_loading(hit: Hit) -> Diagnosis | None:
    in_loader = hit.within(_IN_TORCH_LOAD, 3) and not hit.within(r"_open_file:|open\(name", 1)
    untraced = not any(error.frames for error in hit.case.log.errors)
    titled = untraced and hit.case.mentions(r"torch\.load|load\w* (?:\w+ ){0,3}(?:checkpoint|weights)")
    return damaged(hit) if in_loader or (titled and "Errno" not in hit.message) else None


@on(
    "Unable to load weights from {pytorch|} checkpoint file",
    "INVALID_PROTOBUF : Load model from",
    "could not parse ModelProto from",
    "Internal: unk is not defined",
    "model_proto->ParseFromArray(serialized.data()",
    "has been downloaded but the SHA256 checksum does not",
    "Consistency check failed: file should be of size",
)
def damaged_under_a_library(hit: Hit) -> Diagnosis | None:
    diagnosis = damaged(hit)
    return diagnosis and diagnosis.hedged().ranked(Standing.WEAK)


@on(
    "is a zip archive (did you mean to use torch.jit.load()?)",
    "Only one file(not dir) is allowed in the zipfile",
    "invalid literal for int() with base 8: 'ild_tens",  # the tar reader, on a zip file's `_rebuild_tensor`
)
def zip_format(hit: Hit) -> Diagnosis:
    return CheckpointNewerFormat.certain(
        "the file is in the zip format of PyTorch 1.6 and later",
        "upgrade PyTorch, or load the file with a later one and save it with `_use_new_zipfile_serialization=False`",
    ).explaining(text="InvalidHeaderError|invalid header|invalid literal")


@on(
    "Attempted to read a PyTorch file with version",
    "version_ <= kMaxSupportedFileFormatVersion",
    "Can't get attribute '_rebuild_{tensor_v2|tensor_v3|parameter|parameter_v2|parameter_with_state|from_type_v2}'",
    "has no attribute '_rebuild_{tensor_v2|parameter}'",
    "maximum supported version for reading is",
    "Unknown builtin op: aten::{...1200}Serialized File",
)
def newer_format(hit: Hit) -> Diagnosis:
    advice = "upgrade PyTorch to the release that saved it"
    return CheckpointNewerFormat.certain("the file was saved by a later PyTorch", advice)


@on("A load persistent id instruction was encountered")
def read_as_a_plain_pickle(hit: Hit) -> Diagnosis | None:
    """A zip file starts with "P", which is that instruction."""
    if hit.within(r"(?<![\w.])pickle\.load\(|joblib|np\.load", 2) or not _is_loading(hit):
        return None
    message = "the file is in the zip format of PyTorch 1.6 and later, and was read as a plain pickle"
    return CheckpointNewerFormat.likely(message, "load it with `torch.load` of PyTorch 1.6 or later")
