"""NaN, infinity, and probabilities that are none."""

import re

from torchtriage.catalogue.values.assertions import asserted
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing

_NAN_LOSS = r"(?ia)(?<![a-z])(?<!best.)loss(?:es)?\b[^\n,;|]{0,24}?(?<![a-z])nan\b|\bnan (?:in (?:the )?)?loss"
_INFINITE_LOSS = r"(?ia)^(?!.*(?:best|min|lowest|prev)).{0,400}loss['\"]?\ ?[:=]\ {0,3}-?inf\b"
_AROUND_NAN = (": nan", "=nan", "= nan", "s nan", "(nan", "nan loss", "e nan", "to nan", "为nan", "成nan", "是nan")
_FINITE_LOSS = re.compile(r"(?i)\bloss\W{1,4}\d")
_RECOVERY_REACH = 200  # lines at the end of the log, enough to get past a final evaluation


class InvalidProbabilities(Diagnosis, id="invalid-probabilities"):
    """Values that are not probabilities reached BCE or sampling.

    Either raw scores were passed without a sigmoid or softmax, or the model already produces NaN or inf, as it can in
    float16.
    Fix: Use `BCEWithLogitsLoss`. If the values are NaN, find the first operation that makes one.
    """


class LossNotFinite(Diagnosis, id="loss-not-finite"):
    """The loss or a gradient is NaN or infinite.

    Common sources are a learning rate that is too high, float16 overflow, the logarithm or root of zero, and NaN in the
    data.
    Fix: Check the inputs, run once with `torch.autograd.set_detect_anomaly(True)`, and try bfloat16 or a lower learning
    rate.
    """

    setting = "look for NaN or unscaled values in the data, lower the learning rate, and use bf16 or float32, not fp16"


NOT_PROBABILITIES = InvalidProbabilities.certain("NaN or values outside [0, 1] reach BCE or sampling")


@on(
    "input_val >= zero && input_val <= one",
    "input >= 0. && input <= 1.",
    "x >= 0. && x <= 1.",
    "all elements of input should be between 0 and 1",
    "input value should be between 0~1",
)
def bce_predictions(hit: Hit) -> Diagnosis:
    message = "binary cross entropy got predictions that are NaN or outside [0, 1]"
    advice = "use `BCEWithLogitsLoss` on raw scores; if a sigmoid is already there, the model's output is NaN"
    return asserted(hit, InvalidProbabilities.certain(message, advice))


@on("target_val >= zero && target_val <= one", "all elements of target should be between 0 and 1")
def bce_targets(hit: Hit) -> Diagnosis:
    message = "binary cross entropy got targets that are NaN or outside [0, 1]"
    return asserted(hit, InvalidProbabilities.certain(message, "scale the targets to [0, 1] (masks often hold 255)"))


@on(
    "probability tensor contains either",
    "invalid multinomial distribution",
    "THCNumerics<T>::ge(val, zero)",
    "Assertion `{val >= zero|sum > accZero|cumdist[size - 1] > static_cast<scalar_t>(0)}` failed",
    "0 <= p && p <= 1",
    "0 <= p4 && p4 <= 1",
    "Expected p_in >= 0 && p_in <= 1",
    "Expected parameter {probs|logits} {...200}to satisfy the constraint",
    "The parameter {probs|logits} has invalid values",
)
def sampling(hit: Hit) -> Diagnosis:
    diagnosis = InvalidProbabilities.certain(
        "the probabilities to sample from are NaN, infinite, negative or all zero",
        "check the logits with `torch.isfinite`; float16 overflow (use bfloat16), a temperature of 0, "
        "a fully masked row and diverged weights all lead here",
    )
    return asserted(hit, diagnosis)


@on(
    "Function '{function:word}' returned nan values",
    "Expected parameter {loc|scale} {...200}to satisfy the constraint{...120}nan",
    "returned nan values in its {n:int}th output",
    "total norm of order {...8} for gradients from `parameters` is non-finite",
    "Minimum loss scale reached",
    "Your loss is probably exploding",
    "Current loss scale already at minimum",
    "Predicted boxes or scores contain Inf/NaN",
    "Loss became infinite or NaN",
    "{outputs|output|gradients|gradient} {is|are} NaN",
    "The loss returned in `training_step` is {nan|tensor(nan|inf}",
    "Detected nan and/or inf values in",
    "non-finite loss, ending training",
    "found NaN in local {grad norm|forward loss}",
    "Loss is {nan|inf}, stopping training",
    "A tensor with all NaNs was produced",
    "reducing loss scale to 5e-324",
    "Loss is NaN",
    "NaN loss {during|encountered|detected}",
    "failed to converge because the input matrix contained non-finite",
    "Training failed: NaN persisted for",
    "is corrupted with NaN/Inf weights",
    "inf/nan detected, aborting",
    "NaNs detected in the merged",
)
def not_finite(hit: Hit) -> Diagnosis:
    function = hit["function"]
    return LossNotFinite.certain(
        f"the gradient of `{function}` is NaN" if function else "the loss or its gradients became NaN or infinite",
        "check the batch with `torch.isfinite`, guard `log`, `sqrt` and division with an epsilon, "
        "and try a lower learning rate or bfloat16",
        "at inference, use float32 (`--no-half`) or another VAE" if "all NaNs" in hit.message else None,
    )


@on_unknown
def said_to_be_nan(hit: Hit) -> Diagnosis | None:
    """Every trainer has its own check, in its own words."""
    error = hit.error
    if not error or error.name in ("KeyError", "AttributeError", "TypeError", "NameError"):
        return None
    text = f"{error.opening} {hit.code if error.name == 'AssertionError' else ''}"
    is_checked = re.search(r"(?i)\bnans?\b|non-?finite|not finite|is_?nan|is_?finite|\binfs?\b", text)
    if "boxes1[:, 2:] >= boxes1[:, :2]" in text:  # DETR and its descendants: a box with NaN fails every comparison
        return invalid_distribution(hit)
    of_the_model = re.search(
        r"(?i)loss|grad|logit|output|weight|activation|latent|tensor|predict|training|torch\.", text
    )
    return invalid_distribution(hit) if is_checked and of_the_model else None


@on(
    *(LinePattern(trigger, _NAN_LOSS) for trigger in _AROUND_NAN),
    *(LinePattern(trigger, _INFINITE_LOSS) for trigger in ("loss = inf", "loss: inf", "loss=inf")),
)
def nan_in_the_log(hit: Hit) -> Diagnosis | None:
    """A printed NaN or infinite loss is a failure unless the process's latest word on the matter is a number."""
    lines = hit.case.log.lines
    for index in range(len(lines) - 1, max(hit.match.first, len(lines) - _RECOVERY_REACH), -1):
        if lines[index].stream == hit.line.stream:
            if "nan" in lines[index].text.lower() or re.search(_INFINITE_LOSS, lines[index].opening):
                break
            if _FINITE_LOSS.search(lines[index].text):
                return None
    return not_finite(hit).hedged().ranked(Standing.FALLBACK) if hit.case.may_be_torch else None


@on("Expected parameter {loc|scale} (Tensor of shape", "The parameter {loc|scale} has invalid values")
def invalid_distribution(hit: Hit) -> Diagnosis:
    return not_finite(hit).hedged().ranked(Standing.WEAK)


@on(
    "matrix contains invalid numeric entries",
    "Input contains NaN",
    "array must not contain infs or NaNs",
    "probabilities contain NaN",
    "cannot convert float NaN to integer",
    "NaN or Inf found in input tensor",
)
def nan_met_later(hit: Hit) -> Diagnosis | None:
    """Other libraries are often the first to notice what the model has produced."""
    after_training = hit.case.mentions(
        r"after (?:\w+ ){1,3}(?:epochs|iterations|steps)|matcher|learning rate|numeric entr"
    )
    return (
        invalid_distribution(hit) if after_training or (hit.case.may_be_torch and hit.case.logged(_NAN_LOSS)) else None
    )
