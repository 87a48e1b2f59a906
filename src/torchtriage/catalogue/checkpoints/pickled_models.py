"""A model that was saved whole, with `torch.save(model)`."""

import re

from torchtriage.catalogue.apis.dated import ApiRemoved, TorchTooOld
from torchtriage.catalogue.batches.wrappers import WrapperHidesAttribute
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing

_COPY_THE_WEIGHTS = "build the model from its code and copy the weights: `model.load_state_dict(loaded.state_dict())`"


class CheckpointPickledModel(Diagnosis, id="checkpoint-pickled-model"):
    """A pickled model does not fit the present code.

    `torch.save(model)` stores class paths and attributes, not code. It breaks when modules move or when PyTorch's
    layers gain attributes.
    Fix: Load it once in its original environment, and save its `state_dict()`.
    """

    outranks = (WrapperHidesAttribute,)


@on(
    LinePattern("t get attribute", r"Can.t get attribute \W?(?P<name>[\w.]{1,200})\W? on\b"),
    "No module named '{name:word}'",
    "No module named {name:word}",
    "'module' object has no attribute '{name:word}'",
)
def class_has_moved(hit: Hit) -> Diagnosis | None:
    unpickling = hit.within(r"torch/serialization\.py:(?:find_class|_load|_legacy_load)|torch\.load\(", 2)
    home = re.search(r"on <module '(\w+)[\w.]*'( from '[^']{1,400}-packages)?", hit.message)
    if home and home[2] and home[1] != "torch":
        return None  # another release of that package has the class
    by_pickle = "get attribute" in hit.message and not hit.case.mentions(r"__(?:mp_)?main__|multiprocessing")
    titled = by_pickle or (not hit.frames and hit.case.mentions(r"torch\.load\(")) or (home and home[1] == "torch")
    if not (unpickling or titled) or hit["name"].startswith("_rebuild_"):
        return None
    top = hit["name"].partition(".")[0]
    is_a_packages = top != "torch" and any(frame.package == top for frame in hit.frames)
    return CheckpointPickledModel.certain(
        f"the file holds pickled objects, and `{hit['name']}` is not where it was when they were saved",
        f"install the version of {top} that saved the file: upgrade it for a newer model" if is_a_packages else None,
        f"make `{hit['name']}` importable under that name (use the version of the code that saved it), load the "
        "file once, and save `model.state_dict()` instead",
    ).explaining(ApiRemoved, TorchTooOld)


@on(
    "object has no attribute '{padding_mode|track_running_stats|recompute_scale_factor|_non_persistent_buffers_set}'",
    "object has no attribute '{divisor_override|approximate|_state_dict_pre_hooks|_forward_hooks_with_kwargs}'",
    "object has no attribute '{_flat_weights|_flat_weights_names|proj_size|batch_first|norm_first|align_corners}'",
    "object has no attribute '{_forward_pre_hooks|_state_dict_hooks|_load_state_dict_pre_hooks|_backward_pre_hooks}'",
    "object has no attribute '{_reversed_padding_repeated_twice|label_smoothing|_qkv_same_embed_dim|antialias}'",
    "object has no attribute 'src_device_obj'",
)
def layer_from_another_version(hit: Hit) -> Diagnosis | None:
    owner = re.search(r"'(\w{1,60})' object has no attribute '(\w{1,60})", hit.message)
    if not owner or owner[1] in ("NoneType", "Namespace"):
        return None
    if owner[1].endswith("DataParallel") and owner[2] != "src_device_obj":
        return None
    message = f"this `{owner[1]}` was pickled by a PyTorch that did not give it `{owner[2]}`"
    return CheckpointPickledModel.likely(message, _COPY_THE_WEIGHTS)


@on(LinePattern("object has no attribute", r"'\w{1,60}[123]d' object has no attribute '\w"))
def any_layer_from_another_version(hit: Hit) -> Diagnosis | None:
    """Other attributes may just be misspelt, so the text has to speak of a model from an older release."""
    older = hit.case.reported(r"(?:trained|saved|pickled)[^.\n]{0,30}(?:torch\W{0,3}\d|older|old version)")
    return layer_from_another_version(hit) if older else None


@on("SourceChangeWarning")
def classes_changed(hit: Hit) -> Diagnosis | None:
    if not hit.case.said("object has no attribute"):
        return None
    message = "the model was pickled whole, and its classes have changed since"
    diagnosis = CheckpointPickledModel.likely(message, _COPY_THE_WEIGHTS).ranked(Standing.WARNING)
    return diagnosis.explaining(text="object has no attribute")


@on("' object is not subscriptable")
def model_taken_for_a_checkpoint(hit: Hit) -> Diagnosis | None:
    looked_up = re.search(r"(?i)(?:torch\.load\(.{0,200}\)|\b(?:ckpt|checkpoint|state|state_dict))\[['\"]", hit.code)
    if not looked_up or re.search(r"'(?:NoneType|Tensor|Namespace|int|float|bool|set|method|function)'", hit.message):
        return None
    return CheckpointPickledModel.likely(
        "the file holds a whole pickled model, and the code takes it for a dictionary",
        "use what `torch.load` returns as the model, or save it in the layout that the loader reads",
    )


@on("Expected state_dict to be dict-like, got <class", "object has no attribute 'copy'")
def model_given_as_state_dict(hit: Hit) -> Diagnosis | None:
    if re.search(r"NoneType|'(?:str|list|tuple)'", hit.message) or not hit.case.mentions("load_state_dict|dict-like"):
        return None
    return CheckpointPickledModel.likely(
        "the file holds a whole pickled model, and `load_state_dict` needs only its weights",
        "pass `torch.load(path).state_dict()`",
    )


@on("cannot instantiate '{PosixPath|WindowsPath}' on your system")
def path_of_another_system(hit: Hit) -> Diagnosis:
    return CheckpointPickledModel.likely(
        "the file holds a `pathlib` path that was pickled on another operating system",
        "save only the `state_dict()` there; or before loading, set `pathlib.PosixPath = pathlib.WindowsPath` "
        "(on Linux, the reverse)",
    )
