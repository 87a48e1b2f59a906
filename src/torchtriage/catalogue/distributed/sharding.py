"""DeepSpeed's ZeRO, FSDP and DTensor."""

import re

from torchtriage.catalogue.checkpoints.state_dicts import CheckpointModelMismatch
from torchtriage.catalogue.values.layers import ChannelMismatch, LinearSizeMismatch
from torchtriage.catalogue.values.shapes import ShapeMismatch
from torchtriage.engine.case import LONGEST_HEADLINE, Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.model.diagnosis import Diagnosis, Standing

_SHARDED = r"zero[-_ ]?(?:stage[-_ ]?)?3|stage[-_ ]?3|deepspeed|fsdp|fully_?shard"
_SHARDING_CODE = r"deepspeed/runtime/(?:zero/|config|engine)|torch/distributed/(?:_composable/)?(?:fsdp|_?tensor)/"
_NAMES_SHARDING = r"(?i)ZeRO\W{0,2}(?:[123]|stage)|DeepSpeed|FSDP|(?:NO|FULL|HYBRID)_SHARD|\bDTensor"
_REFUSAL = (
    r"(?i)(?:not|n't) (?:yet |currently )?(?:support|compatible|allowed|possible)|incompatible|only|must|can(?:no|')t"
)
_REFUSING_TYPES = ("AssertionError", "ValueError", "NotImplementedError", "ZeRORuntimeException")


class ShardingMisuse(Diagnosis, id="sharding-misuse"):
    """ZeRO or FSDP is used in a way that it refuses, or a parameter is read while it is sharded.

    Outside its own module's `forward`, a sharded parameter is empty (ZeRO-3), flat (FSDP) or a DTensor (FSDP2). Each
    also limits the dtypes, the device maps and the optimizers that it works with.
    Fix: Call the wrapped model on every rank, gather parameters before reading them, or shard less (ZeRO-2, DDP).
    """

    outranks = (ShapeMismatch, LinearSizeMismatch, ChannelMismatch, CheckpointModelMismatch)


@on(
    "'weight' must be 2-D",
    "weight should have at least three dimensions",
    "mat2 must be a matrix, got 1-D tensor",
    "size mismatch, got {input (|}{...20},{...20}x{...20},{ vec (|}0",
    "size of tensor a (0) must match",
    "must match the size of tensor b (0)",
    "{with shape|in current model is} torch.Size([0])",
    "Trying to set a tensor of shape torch.Size([0])",
    "(which has shape torch.Size([0]))",
    "out of bounds for storage of size 0",
    "non-zero number of elements, but its data is not allocated yet",
    "'status': '{NOT_AVAILABLE|INFLIGHT}'",
    "recomputed metadata: {...2}'shape': torch.Size([0])",
    "Fan in and fan out can not be computed for tensor with fewer than 2",
)
def read_while_sharded(hit: Hit) -> Diagnosis | None:
    # Nothing else leaves an embedding without its two dimensions, or a checkpoint with empty tensors.
    if not (
        hit.case.mentions(_SHARDED)
        or re.search(
            r"must be 2-D|at least three dim|weight.{0,200}Size\(\[0\]\)|Size\(\[0\]\) in|'status'", hit.message
        )
    ):
        return None
    if re.search(r"Size\(\[0\]\) (?:from|in \W)", hit.message):
        return ShardingMisuse.likely(
            "the checkpoint holds empty tensors: it was saved while its parameters were sharded",
            "convert it with `zero_to_fp32.py`, or save it again on every rank with the weights gathered "
            "(`stage3_gather_16bit_weights_on_model_save`, or FSDP's `FULL_STATE_DICT`)",
        ).explaining(CheckpointModelMismatch)
    return ShardingMisuse.likely(
        "a parameter was used while it was partitioned (sharded) by ZeRO-3 or FSDP, so this rank has only a part",
        "start the job with a distributed launcher (`torchrun`, `deepspeed`), and call the wrapped model itself; "
        "prepare a second model (reference, teacher) too",
        "elsewhere, gather first: `deepspeed.zero.GatheredParameters`, `FSDP.summon_full_params`; or use ZeRO-2",
    ).explaining(CheckpointModelMismatch)


@on(
    "Must flatten tensors with uniform dtype",
    "FSDP expects uniform {original parameter|reduce} dtype",
    "FSDP reduce-scatter expects uniform gradient dtype",
    "`FlatParameter` requires uniform dtype",
    "Cannot flatten integer dtype tensors",
)
def mixed_dtypes(hit: Hit) -> Diagnosis:
    return ShardingMisuse.certain(
        "parameters that are sharded together must have the same dtype",
        "cast the whole model, adapters included, to one dtype before it is wrapped, and upcast no single layers; "
        "for QLoRA, set `bnb_4bit_quant_storage` to that dtype",
    )


@on("got mixed torch.Tensor and DTensor")
def mixed_tensors(hit: Hit) -> Diagnosis:
    return ShardingMisuse.certain(
        "an operation got both a sharded DTensor and a plain tensor",
        "call the sharded module itself, so that it gathers its parameters (`register_fsdp_forward_method` for other "
        "methods); apply `fully_shard` to the root too, and build the optimizer afterwards",
        "elsewhere, convert one of them: `full_tensor()` or `distribute_tensor`",
    )


def _refused(hit: Hit, *advice: str) -> Diagnosis:
    # A bare assertion has only its code to show.
    words = re.sub(r"^[\w.]{0,200}(?:Error|Exception)\b:?", "", hit.line.text[hit.match.column :]).strip()
    words = words or (hit.frames[-1].code if hit.frames else "")
    return ShardingMisuse.certain(f"sharding refuses this setup: {words[:LONGEST_HEADLINE]}", *advice)


def _refusal(advice: str, *wordings: str) -> None:
    """Add a rule for messages that say what is wrong, and lack only what to do."""
    on(*wordings)(lambda hit: _refused(hit, advice))


_refusal(
    "remove `device_map` and `low_cpu_mem_usage` from `from_pretrained`: the launcher places the model",
    "DeepSpeed Zero-3 is not compatible with {passing a `device_map`|`low_cpu_mem_usage=True`}",
    "You can't train a model that has been loaded with `device_map='auto'` in any distributed mode",
)
_refusal(
    'set those values to "auto" in the DeepSpeed config; else `train_batch_size` must be the micro batch times the '
    "accumulation steps times the number of GPUs",
    "Check batch related parameters. train_batch_size is not equal",
    "Please correct the following DeepSpeed config values that mismatch",
)
_refusal(
    "pass `use_orig_params=True`, or wrap frozen and trainable parameters apart",
    "Must flatten tensors with uniform `requires_grad`",
    "`FlatParameter` requires uniform `requires_grad`",
)
_refusal(
    "call `torch.cuda.set_device(local_rank)` first, and load the model on the CPU or that GPU, without a `device_map`",
    "Inconsistent compute device and {`|'}device_id{`|'} on rank",
)
_refusal(
    "set `fsdp_transformer_layer_cls_to_wrap` to the class name of this model's layers",
    "Could not find the transformer layer class",
)
_refusal(
    "update accelerate and transformers, or go back to DeepSpeed 0.15.4; or use ZeRO-1, or no accumulation",
    "no_sync context manager is incompatible with gradient partitioning",
)
_refusal(
    "checkpoint activations with `use_reentrant=False`, and call `backward` once for each step",
    "Gradient computed twice for this partition",
)
_refusal(
    "resume on the same number of GPUs, or convert the checkpoint with `ds_to_universal.py` or `zero_to_fp32.py`",
    "The checkpoint being loaded used a DP world size of",
)
_refusal(
    "define the optimizer and the scheduler either in the DeepSpeed config or in the code, and not in both",
    "You cannot create a `Dummy{Optim|Scheduler}` without specifying",
    "in the config file and in the code at the same time",
)
_refusal(
    "run that operation on `to_local()` or `full_tensor()`, leave that module unsharded, or upgrade PyTorch",
    "does not have a sharding strategy registered",
    "found no DeviceMesh from dtensor args",
    "DTensor does not support cross-mesh operation",
)
_refusal(
    "resize or replace parameters before the model is wrapped, and wrap tied ones together",
    "Cannot writeback when the {parameter|gradient} shape changes",
)
_refusal(
    "use `DeepSpeedCPUAdam`, or set `zero_force_ds_cpu_optimizer` to false",
    "You are using ZeRO-Offload with a client provided optimizer",
)
_refusal(
    "run the same modules in the same order on every rank, and the root module first; or use ZeRO-2 or DDP",
    "still have inflight params",
    "Detected a disagreement on list length between rank",
    "Non-root FSDP instance's `_is_root` should not have been set",
    "requires running forward through the root module first",
)


@on_unknown
def refused(hit: Hit) -> Diagnosis | None:
    """These libraries check a setup in hundreds of places, and so do the trainers on top of them."""
    error = hit.error
    if not error or (error.type and error.name not in (*_REFUSING_TYPES, "RuntimeError")):
        return None
    text = error.opening
    raised_there = hit.within(_SHARDING_CODE, 1) and re.match(r"assert |raise |$", hit.frames[-1].code)
    says_so = re.search(_NAMES_SHARDING, text) and re.search(_REFUSAL, text)
    if not (raised_there or says_so) or re.search(r"(?i:version|install|compil)|>=|CUDA|NCCL", text):
        return None
    if "dtype" in f"{text} {hit.frames[-1].code if hit.frames else ''}" and not says_so:
        return mixed_dtypes(hit).hedged().ranked(Standing.WEAK)
    advice = "change that setting in the DeepSpeed or FSDP config, or shard less: ZeRO-2 or DDP"
    if re.search(r"(?i)distributed (?:training|launch)|torchrun", text):
        advice = "start the job with a distributed launcher: `torchrun`, `accelerate launch` or `deepspeed`"
    return _refused(hit, advice).hedged().ranked(Standing.WEAK)
