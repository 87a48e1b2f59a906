"""A model inside its DataParallel or DDP wrapper, or outside."""

from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis


class WrapperHidesAttribute(Diagnosis, id="wrapper-hides-attribute"):
    """The attribute is on the wrapped model.

    DataParallel and DistributedDataParallel forward calls, but no other attributes or methods.
    Fix: Read it from `model.module`.
    """


class ModelNotWrapped(Diagnosis, id="model-not-wrapped"):
    """`.module` is read from a bare model.

    Only DataParallel and DistributedDataParallel have `.module`. Code written for several GPUs often skips the wrapper
    on one.
    Fix: Use `getattr(model, "module", model)`.
    """


@on("'{DataParallel|DistributedDataParallel|DataParallelModel}' object has no attribute '{name:word}'")
def hidden_attribute(hit: Hit) -> Diagnosis | None:
    if hit.within(r"nn/parallel/distributed\.py", 2) and hit["name"].startswith("_"):
        return None  # the wrapper's own internals, not the model's
    if "FullySharded" in hit.message:
        return None  # FSDP passes attributes on
    message = f"`{hit['name']}` belongs to the model, and its DataParallel or DDP wrapper does not pass it on"
    return WrapperHidesAttribute.certain(message, f"use `model.module.{hit['name']}`")


@on(
    "'{DataParallel|DistributedDataParallel}' object is not {subscriptable|iterable}",
    "'DataParallel' object does not support indexing",
)
def indexed_wrapper(hit: Hit) -> Diagnosis | None:
    if hit.within(r"torch\.load|load_state_dict|checkpoint\[|state_dict"):
        return None
    return WrapperHidesAttribute.certain("the wrapper cannot be indexed like the model", "use `model.module`")


@on(LinePattern("object has no attribute 'module'", r"'?(?P<owner>\w{1,80})'? object has no attribute 'module'"))
def not_wrapped(hit: Hit) -> Diagnosis | None:
    if hit["owner"] in ("NoneType", "dict", "OrderedDict", "list", "str", "Namespace", "function"):
        return None
    return ModelNotWrapped.certain(
        f"`.module` exists only on a DataParallel or DDP wrapper, and this is a bare `{hit['owner']}`",
        'use `getattr(model, "module", model)`, which works on one GPU too',
    )
