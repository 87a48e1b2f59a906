"""A batch of one that loses its dimension."""

import re

from torchtriage.catalogue.batches import clues, ragged
from torchtriage.catalogue.batches.batch_size import HardCodedBatchSize
from torchtriage.catalogue.values import layers, shapes
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on
from torchtriage.model.diagnosis import Diagnosis
from torchtriage.model.report import Location

_BARE_SQUEEZE = re.compile(r"(?i)(?<!un)squeeze_?\(\s?\)|torch\.squeeze\((?:[^,()]|\([^()]{0,80}\)){1,80}\)")
_LONGEST_CODE_LINE = 400
_MID_RUN = r"for a while|after (?:\w{1,9} ){1,3}(?:epochs?|iterations|steps|batches)|sometimes|randomly|occasionally"
_BLAMES_BATCH = r"\b(?:if|when|whenever|only|with|for|using|use|set)\b[^.\n]{0,40}(?:batch|single|one (?:sample|image))"
_TOO_FEW = "a tensor has a dimension too few"


class SqueezeDropsBatch(Diagnosis, id="squeeze-drops-batch"):
    """A bare `squeeze()` also removes a batch of one.

    Without an argument, `squeeze()` removes every dimension of size one. That includes the batch when an epoch's last
    batch, or a DataParallel replica's share of it, holds a single sample.
    Fix: Name the dimension, as in `squeeze(-1)`, or use `flatten(1)` after pooling.
    """

    outranks = (
        shapes.ShapeMismatch,
        layers.LinearSizeMismatch,
        layers.ChannelMismatch,
        layers.TargetShapeMismatch,
        ragged.RaggedBatch,
        HardCodedBatchSize,
    )

    @classmethod
    def dropped(cls, *, in_replica: bool, pooled: bool, detail: str = "", certain: bool = False) -> "SqueezeDropsBatch":
        """Return the diagnosis for a lost batch dimension. `pooled`: the squeezed tensor is a pooled feature map."""
        who = "a replica with one sample" if in_replica else "a batch of one"
        message = f"{who} loses its batch dimension{f' in `squeeze()`: {detail}' if detail else ''}"
        advice = "use `.flatten(1)` in place of `.squeeze()`" if pooled else "name the dimension, as in `.squeeze(-1)`"
        return (cls.certain if certain else cls.likely)(message, advice)


def _is_ruled_out(hit: Hit) -> bool:
    """Return whether a run recorded this failure, and saw no squeezed batch flow into it."""
    event = hit.error.reshape if hit.error else None
    return bool(hit.error and hit.error.recorded) and not (event and event.kind == "squeeze" and event.reached)


def _suspected(hit: Hit) -> Diagnosis | None:
    message = "if only some batches fail, a bare `squeeze()` may drop a batch of one"
    return None if _is_ruled_out(hit) else SqueezeDropsBatch.possibly(message)


def _bare_squeeze(hit: Hit) -> Location | None:
    """Return the `squeeze()` that the static checks blame, or else any in the traceback or the pasted code."""
    if blamed := hit.case.code_faults(SqueezeDropsBatch):
        return blamed[0]
    traced = [(frame.file, frame.line, frame.code) for frame in reversed(hit.frames) if frame.package != "torch"]
    pasted = [(line.file, line.number, line.text) for line in hit.case.log.lines if "queeze" in line.text]
    for file, number, code in (*traced, *pasted):
        if number and (call := _BARE_SQUEEZE.search(code[:_LONGEST_CODE_LINE])):
            return Location(file, number, "drops every dimension of size one", code, call.start() + 1, call.end() + 1)
    return None


def _squeezed(hit: Hit, detail: str = _TOO_FEW, note: str | None = None) -> Diagnosis | None:
    if _is_ruled_out(hit):
        return None
    place = _bare_squeeze(hit)
    pooled, certain = bool(place and "pool" in (place.source or "")), bool(place and hit.in_replica)
    diagnosis = SqueezeDropsBatch.dropped(in_replica=hit.in_replica, pooled=pooled, detail=detail, certain=certain)
    search = None if place else commands.check(hit, "find the bare `squeeze()`")
    return diagnosis.at(place).noting(note).advising(search, commands.sweep(hit))


@on(*shapes.RANKS_DIFFER)
def lost_dimension(hit: Hit, detail: str = _TOO_FEW, leading_one_lost: bool = False) -> Diagnosis | None:
    """Return the diagnosis if two clues agree. `leading_one_lost`: the sizes show that a first 1 is what is missing."""
    in_sight = bool(_bare_squeeze(hit) or hit.case.reported(r"(?<!un)squeeze(?![(\w])"))
    single = clues.batch_of_one(hit)
    blamed = single and bool(hit.case.reported(_BLAMES_BATCH))
    others_passed = clues.at_last_batch(hit) or bool(leading_one_lost and hit.case.reported(_MID_RUN))
    return _squeezed(hit, detail) if in_sight + single + blamed + others_passed + leading_one_lost >= 2 else None


@on(*shapes.MISSING_DIMENSION)
def missing_dimension(hit: Hit) -> Diagnosis | None:
    if _bare_squeeze(hit) and not layers.in_loss(hit):
        return _squeezed(hit)
    return lost_dimension(hit) or _suspected(hit)


@on(
    "not enough values to unpack (expected {wanted:int}, got {got:int})",
    "tuple index out of range",
    "object is not iterable",
    "axis 1 is out of bounds for array of dimension 1",
    "zero-dimensional arrays cannot be concatenated",
    "len() of unsized object",
    "too many indices for array",
)
def python_error_after_squeeze(hit: Hit) -> Diagnosis | None:
    """Plain Python's and NumPy's errors are ours only with both a `squeeze()` and a batch of one in sight."""
    return _squeezed(hit) if hit.case.may_be_torch and _bare_squeeze(hit) and clues.batch_of_one(hit) else None


@on(*layers.INPUT_RANK)
def input_rank(hit: Hit) -> Diagnosis | None:
    unbatched = hit["got"] == "1"  # a vector where (batch, features) is due
    suspect = unbatched or (_bare_squeeze(hit) and not layers.has_extra_dimension(hit))
    return lost_dimension(hit, leading_one_lost=unbatched) if suspect else None


@on(*layers.MATRIX_PRODUCT)
def matrix_product(hit: Hit) -> Diagnosis | None:
    match hit.shape("left"), hit.shape("right"):
        case (rows, 1), (expected, _) if rows == expected:
            return lost_dimension(hit, f"the input is {rows} x 1", leading_one_lost=True)
    return None


@on(*layers.LOSS_SIZES)
def loss_sizes(hit: Hit) -> Diagnosis | None:
    if re.search(r"got input: \[(?:\]|\d+\], target: \[1\])", hit.message):
        return lost_dimension(hit, "the scores are one-dimensional", leading_one_lost=True)
    return lost_dimension(hit) if "1" in (hit["input"], hit["target"]) and clues.batch_of_one(hit) else None


@on(*layers.LOSS_SHAPES)
def loss_shapes(hit: Hit) -> Diagnosis | None:
    predicted, target = hit.shape("input"), hit.shape("target")
    if predicted is None or target is None or not layers.lacks_leading_one(predicted, target):
        return None
    sizes = layers.prediction_and_target(hit)
    if () in (predicted, target):  # nothing but a squeeze makes a scalar of a batch
        return _squeezed(hit, sizes)
    return lost_dimension(hit, sizes, leading_one_lost=True) or _suspected(hit)


@on(*ragged.STACK)
def stack(hit: Hit) -> Diagnosis | None:
    first, second = hit.shape("first"), hit.shape("second")
    if first is None or second is None or len(first) == len(second) or ragged.may_be_loading(hit):
        return None
    return lost_dimension(hit, f"{first} against {second}", leading_one_lost=first[1:] == second)


@on(*ragged.GATHER)
def gather(hit: Hit) -> Diagnosis | None:
    got, wanted = hit.shape("got"), hit.shape("wanted")
    if got is None or wanted is None:
        return gather_of_other_ranks(hit) if _bare_squeeze(hit) else None
    return gather_of_other_ranks(hit, f"{got} against {wanted}") if len(got) != len(wanted) else None


@on(
    "Expected all input tensors to have the same number of dimensions",
    "tensor.ndimension() == static_cast<int64_t>(expected_size.size())",
)
def gather_of_other_ranks(hit: Hit, sizes: str = "outputs with different numbers of dimensions") -> Diagnosis | None:
    example = "the last replica gets one sample when, say, a batch of 3 is split 2 + 1 over 2 GPUs"
    return _squeezed(hit, f"gather sees {sizes}", example)
