"""A state dict that does not fit its model."""

import re
from itertools import islice

from torchtriage.catalogue.packages.mismatch import PackageVersionMismatch
from torchtriage.catalogue.values.shapes import BROADCAST, IN_PLACE_BROADCAST, ShapeMismatch
from torchtriage.engine.case import LONGEST_HEADLINE, Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.model.diagnosis import Diagnosis, Standing

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_CLIPPED_NAMES = {name[cut:] for name in ("weight", "running_mean", "running_var") for cut in (1, 2, 3)}
_CHECKPOINT_ENTRIES = {"state_dict", "model", "optimizer", "epoch", "model_state_dict"}
_RESIZED = r"(?s)size mismatch for ([\w.]{1,200}?):.{0,40}?(\[[\d, ]{0,60}\]).{0,80}?(\[[\d, ]{0,60}\])"
_RESIZE_FIRST = "if tokens were added to the vocabulary, call `resize_token_embeddings` before loading"
_KEY_OF_A_CHECKPOINT = r"(?:state_dict|^pytorch-lightning_version|\w[./](?:weight|bias))$"
_MOST_HEADINGS = 5  # a report repeats its error a few times, and a job's ranks all repeat the same
_REACH = 200  # lines: lists that a paste has wrapped, or the way from a title to its traceback
_LIST_LENGTH = 6000  # characters: a hundred keys are enough to compare two lists
_ONE_LAYERS_KEYS = 6  # BatchNorm has five


class CheckpointModelMismatch(Diagnosis, id="checkpoint-model-mismatch"):
    """The checkpoint is for a different model.

    Layers are missing, extra or of other sizes, because the configuration, the class count or the code differs from
    what was saved.
    Fix: Build the model as it was saved, or leave out the layers that are meant to change.
    """

    outranks = (ShapeMismatch,)
    setting = (
        "choose the config (model size, version, number of classes) that this checkpoint was trained with, or "
        "download the checkpoint for this config"
    )


class CheckpointKeyPrefix(Diagnosis, id="checkpoint-key-prefix"):
    """The checkpoint's keys differ by a wrapper's prefix.

    DataParallel and DDP put `module.` before every key, and `torch.compile` puts `_orig_mod.`. With `strict=False` the
    error disappears and nothing is loaded.
    Fix: Strip the prefix when loading, and save the unwrapped model's state.
    """

    outranks = (CheckpointModelMismatch,)


_DOES_NOT_FIT = (
    "Error(s) {in |}loading state_dict for",
    "{Missing|Unexpected} key(s) in state_dict",
    'unexpected key "{key:word}" in state_dict',
    "missing keys in state_dict",
    "copying a param {with shape|of}",
    "While copying the parameter named",
    "loaded state dict {contains a parameter group that doesn't match|has a different number of parameter groups}",
    "Trying to set a tensor of shape",
    "consider adding `ignore_mismatched_sizes=True`",
    "size mismatch for {key:word}: copying",
    "'ignore_mismatched_sizes' to `False`",
    "Following weights were not initialized from checkpoint",
    "Invalid LoRA checkpoint",
    "required but not present in model",
)


@on(*_DOES_NOT_FIT)
def other_layers(hit: Hit) -> Diagnosis:
    missing, unexpected, resized = _differences(hit)
    if _CHECKPOINT_ENTRIES & set(unexpected):
        inner = next((key for key in unexpected if "model" in key or key == "state_dict"), "state_dict")
        return CheckpointModelMismatch.likely(
            "the file is a whole training checkpoint, and the weights are one entry in it",
            f"load `checkpoint[{inner!r}]`",
        )
    if not resized and (odd := missing + unexpected) and all(key.endswith("embeddings.position_ids") for key in odd):
        return PackageVersionMismatch.likely(
            "transformers stopped saving `position_ids` in 4.31, and the checkpoint is from the other side of that",
            "pass `strict=False`: this buffer holds no weights",
            f"or install transformers{'>=' if missing else '<'}4.31",
        )
    if "parameter group" in hit.message:
        return CheckpointModelMismatch.certain(
            "the optimizer's state was saved for other parameters than this one has",
            "freeze and group the parameters as they were when it was saved, or resume with the weights alone",
        )
    what = "the checkpoint's layers are not this model's"
    if resized:
        what = f"`{resized[1]}` is {resized[2]} in the checkpoint and {resized[3]} in the model"
    elif missing or unexpected:
        what += f": `{(missing or unexpected)[0]}` is only in the {'model' if missing else 'checkpoint'}"
    diagnosis = CheckpointModelMismatch.certain(
        what,
        _RESIZE_FIRST if resized and re.search(r"embed_tokens|lm_head|word_embeddings|wte", resized[1]) else None,
        "build the same model, with the architecture that it was saved with; to change a layer on purpose, "
        "delete its keys from the checkpoint and pass `strict=False`",
    )
    return diagnosis if resized or (missing and unexpected) else diagnosis.hedged()


@on(*_DOES_NOT_FIT, "_IncompatibleKeys(missing_keys=['")
def prefixed_keys(hit: Hit) -> Diagnosis | None:
    missing, unexpected, resized = _differences(hit)
    if not resized and (prefix := _differing_prefix(missing, unexpected, hit)):
        saved_wrapped = any(prefix in key for key in unexpected)
        change = f"k.replace({prefix!r}, '', 1)" if saved_wrapped else f"{prefix!r} + k"
        fault = CheckpointKeyPrefix.certain(
            f"the {'checkpoint' if saved_wrapped else 'model'}'s keys have `{prefix}` in them and the other's do not",
            f"rename them: `{{{change}: v for k, v in state.items()}}`",
        ).noting("`strict=False` would hide the error and load nothing")
        other = CheckpointModelMismatch.possibly(
            "the paste lacks the other list: the checkpoint may be another model's"
        )
        return fault if unexpected else fault.hedged().or_else(other)
    if missing and not (unexpected or resized) and "_orig_mod" not in missing[0] and hit.case.mentions("_orig_mod"):
        message = "the checkpoint seems to come from a compiled model, whose keys start with `_orig_mod.`"
        return CheckpointKeyPrefix.likely(message, 'load it with `key.removeprefix("_orig_mod.")` for each key')
    if any(key in _CLIPPED_NAMES for key in unexpected):
        message = "the code cut `module.` off keys that did not have it"
        return CheckpointKeyPrefix.likely(message, 'use `key.removeprefix("module.")` in place of `key[7:]`')
    return None


@on(
    "'{collections.OrderedDict|dict}' object has no attribute '{eval|to|cuda|float|half|train|parameters|state_dict}'",
    "'collections.OrderedDict' object is not callable",
)
def weights_taken_for_a_model(hit: Hit) -> Diagnosis | None:
    if "OrderedDict" not in hit.message and not re.search(r"(?i)model|net\b|torch\.load|ckpt|checkpoint", hit.code):
        return None
    return CheckpointModelMismatch.likely(
        "the file holds a state dict (weights only), and the code takes it for a whole model",
        "build the model, and call `model.load_state_dict(torch.load(path))`",
    ).ranked(Standing.WEAK)


@on("Trying to restore {optimizer|training|learning rate scheduler} state but checkpoint contains only the model")
def weights_alone(hit: Hit) -> Diagnosis:
    advice = "load it with `load_from_checkpoint`, and start a new run, rather than resume with `ckpt_path`"
    return CheckpointModelMismatch.certain("the checkpoint holds only weights, and no optimizer state", advice)


@on("PytorchStreamReader failed locating file {constants.pkl|.data/}")
def not_torchscript(hit: Hit) -> Diagnosis:
    return CheckpointModelMismatch.certain(
        "the file was written by `torch.save`, and is being loaded as TorchScript or a `torch.package`",
        "load it with `torch.load`, or export the model with `torch.jit.script(model).save(path)` first",
    )


@on_unknown
def entry_missing(hit: Hit) -> Diagnosis | None:
    key = hit.error.message.partition("\n")[0].strip("'\" ") if hit.error and hit.error.name == "KeyError" else ""
    looked_up = re.search(r"(?i)(?:torch\.load\(.{0,200}\)|(?:ckpt|checkpoint|state_dict)\w{0,20}|\bsd)\[", hit.code)
    if key and hit.within(r"[:.]_?load_(?:weights|pretrained)\w*: (?:$|.{0,80}param)", 1):
        return CheckpointModelMismatch.likely(
            f"the checkpoint has weights for `{key[:LONGEST_HEADLINE]}`, which this model lacks",
            "load it with the model, and the quantization, that saved it; merge a LoRA adapter first",
        ).ranked(Standing.WEAK)
    if not key or not (looked_up or re.search(_KEY_OF_A_CHECKPOINT, key)):
        return None
    return CheckpointModelMismatch.likely(
        f"the checkpoint has no entry `{key[:LONGEST_HEADLINE]}`: it is the wrong file, or was saved in another layout",
        "print its `.keys()`; if those are the names of layers, it is the state dict itself",
    ).ranked(Standing.WEAK)


def _differences(hit: Hit) -> tuple[list[str], list[str], re.Match[str] | None]:
    """Return the missing keys, the unexpected ones, and the first tensor of another size."""
    log, start = hit.case.log, hit.error.at if hit.error else max(0, hit.match.first - 2)  # the lists are neighbours
    onward = "\n".join(line.text for line in log.lines[start : start + _REACH])
    text = "\0".join([onward, *(error.message for error in log.errors[:_MOST_HEADINGS])])
    return _listed("[Mm]issing", text), _listed("[Uu]nexpected", text), re.search(_RESIZED, text)


def _listed(kind: str, text: str) -> list[str]:
    """Return the keys under the first such heading that has any: a title often quotes the heading alone."""
    for heading in islice(re.finditer(rf"{kind}[ _]key(?:\(s\)|s)?(?: in state_dict)?\W{{1,6}}", text), _MOST_HEADINGS):
        rest = text[heading.end() - 1 : heading.end() + _LIST_LENGTH]
        rest = re.split(r"[Uu]nexpected[ _]key|[Mm]issing[ _]key|size mismatch|in state_dict|\0", rest)[0]
        if keys := re.findall(r"""["']([\w.]{1,200})["']""", rest):
            return keys
    return re.findall(rf"{kind} key (\w{{1,80}}\.[\w.]{{1,200}}) in state_dict", text)


def _differing_prefix(missing: list[str], unexpected: list[str], hit: Hit) -> str | None:
    """Return a prefix whose removal turns one list's keys into the other's. Either may be cut short or absent."""
    for prefix in _WRAPPER_PREFIXES:
        for wrapped, bare in ((unexpected, missing), (missing, unexpected)):
            if not wrapped or not all(prefix in key for key in wrapped[:5]) or any(prefix in key for key in bare[:5]):
                continue
            if {key.replace(prefix, "", 1) for key in wrapped} & set(bare):
                return prefix
            if not bare and wrapped[0].startswith(prefix) and _other_list_was_cut(hit, missing):
                return prefix
    for longer, shorter in ((unexpected, missing), (missing, unexpected)):
        same = next((key for key in shorter if longer and longer[0].endswith(f".{key}")), None)
        if same:
            prefix = longer[0].removesuffix(same)
            if all(key.startswith(prefix) for key in longer[:3]):
                return prefix
    return None


def _other_list_was_cut(hit: Hit, missing: list[str]) -> bool:
    """A wrapped model that merely has a layer more or less also lists nothing but `module.` keys."""
    if not missing:
        return not hit.case.said("state_dict for {|Distributed}DataParallel:")
    return len(missing) > _ONE_LAYERS_KEYS or not hit.case.mentions(r'Missing key\(s\)[^\n]{0,2000}"\. ?$')


@on(*BROADCAST, IN_PLACE_BROADCAST)
def other_optimizer_state(hit: Hit) -> Diagnosis | None:
    """An optimizer loads its state by position, and compares no shapes. Its next step is the first to notice."""
    if not hit.within(r"torch/optim/(?!lr_scheduler|optimizer|swa_utils)", 1):
        return None
    return CheckpointModelMismatch.likely(
        "the optimizer's state does not fit its parameters: it was saved for others, or for another order of them",
        "build the optimizer with the groups and the order that it was saved with, or resume without its state",
        "if a parameter was resized after a step, make a new optimizer",
    )
