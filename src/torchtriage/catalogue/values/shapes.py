"""Reshapes, broadcasts and concatenations whose sizes do not agree.

These are the general answers. The more specific causes listen on the same wordings, and outrank them.
"""

import re
from math import prod

from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.failure import Shape

RESHAPE = (
    "'{shape:shape}' is invalid for input {of size|with|of} {count:int}",
    "is invalid for input {of size|with}",
    "cannot reshape tensor of 0 elements into shape",
    "don't multiply up to the size of dim",
)
BROADCAST = (
    "size of tensor a ({a:int}) must match the size of tensor b ({b:int}){?} at non-singleton dimension {dim:int}",
    "expanded size of the tensor ({a:int}) must match the existing size ({b:int}){?} at "
    "non-singleton dimension {dim:int}",
    "must match the size of tensor b",
)
IN_PLACE_BROADCAST = "output with shape {got:shape} doesn't match the broadcast shape {wanted:shape}"
CONCATENATION = (
    "Sizes of tensors must match except in dimension {dim:int}. Expected size {a:int} but got size {b:int}",
    "Sizes of tensors must match except in dimension {dim:int}. Got {a:int} and {b:int}{?} in dimension {at:int}",
    "Sizes of tensor{s|} must match except in dimension",
    "inconsistent tensor size",
)
RANKS_DIFFER = (
    "Tensors must have same number of dimensions",
    "{hx|cx} should also be",
    "input must have {2|3} dimensions, got",
)
MISSING_DIMENSION = (
    "Dimension out of range{?} (expected to be in range of [{low:int}, {high:int}], but got {dim:int})",
    "but tensor has no dimensions",
    "cannot be applied to a 0-dim tensor",
    "iteration over a 0-d {tensor|array}",
    "len() of a 0-d tensor",
    "too many indices for tensor of dimension",
    "zero-dimensional tensor (at position {n:int}) cannot be concatenated",
    "number of dims don't match in permute",
    "number of dimensions in the tensor input does not match the length of the desired ordering",
    "Number of dimensions of repeat dims can not be smaller",
    "{mat1|mat2|self} must be a matrix",
    "matrices expected, got 1D",
    "Index tensor must have the same number of dimensions as",
    "{batch1|batch2} must be a 3D tensor",
    "Expected 2 or more dimensions",
    "invalid argument {n:int}: {dimension 1|matrices expected}{...30}out of range of",
)
HIDDEN_STATE = "Expected hidden{|[0]|[1]} size{?} {wanted:shape}, got {got:shape}"
_SAYS_SHAPES_DIFFER = r"""(?xi)
      \b(?:shape|size|dimension)s?\ mismatch
    | \b(?:mismatch(?:ed)?|inconsistent|incompatible|ha(?:s|ve)\ different)\ (?:\w+\ )?(?:shape|dimension)
    | \b(?:shape|dimension)s?\b.{0,120}\b(?:(?:not|n't|must|should)\ match|must\ agree)
    | \b(?:must|should|to)\ (?:have|be\ of)\ (?:the\ )?same\ (?:shape|number\ of\ dimensions|spatial)
    | \bexpected\ (?:\w+\ ){0,3}shape\b.{0,80}\bgot\b | features\ and\ \w+\ tokens\ do\ not\ match
    | \bexpects\ .{0,60}\ to\ be\ of\ (?:length|size|shape)\b | \binput\ shape.{0,40}\ is\ incompatible
    | \b(?:size|shape)\b.{0,60}\bbut\ expected\ (?:size|shape)\b
    | (?s:Input\ tensor\ shape:\ torch\.Size.*Expected\ (?:>=|at\ least\ )?\d+\ dim)  # einops, of a valid pattern
"""
_OTHER_SIZES = r"(?i)checkpoint|state.?dict|pretrained|load|file|version|array"
_ASSERTS_A_SHAPE = r"assert [\w.]+\.(?:shape|size\(\)) ?== ?[\w.]+\.(?:shape|size\(\))$"


class ShapeMismatch(Diagnosis, id="shape-mismatch"):
    """Sizes do not agree.

    A broadcast, concatenation or reshape got sizes that cannot be reconciled, and nothing points to a more specific
    cause.
    Fix: Print the operands' shapes at that line, and follow the odd one back.
    """

    setting = (
        "check that the config, the preprocessing (resolution, sequence length) and every checkpoint or adapter are "
        "for the same model"
    )

    @classmethod
    def unexplained(cls, message: str) -> "ShapeMismatch":
        """Return the diagnosis with the general advice, for sizes that point to nothing in particular."""
        return cls.certain(message, "print the shapes at this line, and follow the unexpected one back")


class NonContiguousView(Diagnosis, id="non-contiguous-view"):
    """`view` was used on memory with the wrong layout.

    After `transpose`, `permute` or slicing, elements are no longer stored in order, and `view` cannot copy.
    Fix: Use `reshape`.
    """

    setting = "look for a version made for this PyTorch, and turn `channels_last` off"


WRONG_BATCH_FIRST = ShapeMismatch.possibly("if the RNN took the sequence length for the batch, `batch_first` is wrong")


@on(*RESHAPE)
def reshape(hit: Hit) -> Diagnosis:
    shape, count = hit.shape("shape"), hit.number("count")
    if not shape or not count or 0 in shape:
        return ShapeMismatch.unexplained("a reshape asks for another number of values than the tensor has")
    room = f"a multiple of {abs(prod(shape))}" if -1 in shape else prod(shape)
    diagnosis = ShapeMismatch.certain(
        f"{count} values cannot be reshaped to {shape}, which holds {room}",
        "the input may have another size than the model was written for; to flatten, use `x.flatten(1)`",
    )
    return diagnosis.hedged() if rows_that_would_fit(shape, count) else diagnosis


def rows_that_would_fit(shape: Shape, count: int) -> int | None:
    """Return the first size with which a reshape would have worked, if it had a first size that may be a batch."""
    rows, rest = divmod(count, prod(shape[1:]))
    return rows if shape[0] > 1 and rows > 0 and not rest else None


@on(*BROADCAST)
def broadcast(hit: Hit) -> Diagnosis:
    diagnosis = ShapeMismatch.unexplained(f"two tensors cannot be broadcast together{clashing_sizes(hit)}")
    if hit.within(r"position_embed|pos_embed|token_type_ids", 2):
        return diagnosis.advising(
            "the input is longer than the position table: truncate it (`max_length`), or resize it"
        )
    return diagnosis


def clashing_sizes(hit: Hit) -> str:
    """Return the end of a message, such as ": 32 against 10 in dimension 0", as far as a broadcast's error tells."""
    dimension = f" in dimension {hit['dim']}" if hit["dim"] else ""
    return f": {hit['a']} against {hit['b']}{dimension}" if hit["a"] else ""


@on(IN_PLACE_BROADCAST)
def in_place_broadcast(hit: Hit) -> Diagnosis:
    sizes = f"{hit.shape('got')} against {hit.shape('wanted')}"
    return ShapeMismatch.unexplained(f"an in-place result does not fit: {sizes}")


@on(*CONCATENATION)
def concatenation(hit: Hit) -> Diagnosis:
    sizes = f": {hit['a']} against {hit['b']}" if hit["a"] else ""
    message = f"tensors cannot be joined, because their other sizes differ{sizes}"
    advice = "downsampling rounds odd sizes: pad inputs to a multiple of the network's total stride (often 32)"
    return ShapeMismatch.certain(message, advice) if differ_by_rounding(hit) else ShapeMismatch.unexplained(message)


def differ_by_rounding(hit: Hit) -> bool:
    """Return whether the sizes of a concatenation are one apart, as at a U-Net's skip connection."""
    a, b = hit.number("a"), hit.number("b")
    return bool(a and b and abs(a - b) == 1)


def unstackable(first: Shape, second: Shape) -> Diagnosis:
    """Return the diagnosis for a `stack` inside a model, which is of something other than samples."""
    message = f"`stack` got tensors of different shapes: {first} against {second}"
    return ShapeMismatch.likely(message, "use `cat`, or pad them")


@on(*MISSING_DIMENSION, *RANKS_DIFFER)
def missing_dimension(hit: Hit) -> Diagnosis:
    message = "a tensor has other dimensions than this line expects"
    if hit["dim"]:
        message = f"dimension {hit['dim']} is asked for, but the last one is {hit['high']}"
    return ShapeMismatch.unexplained(message).hedged()


@on(HIDDEN_STATE)
def hidden_state(hit: Hit) -> Diagnosis:
    diagnosis = ShapeMismatch.certain(hidden_sizes(hit), "shape it as (num_layers x directions, batch, hidden_size)")
    return diagnosis if hit["got"] else diagnosis.hedged()


def hidden_sizes(hit: Hit) -> str:
    """Return what an RNN's error tells of its hidden state."""
    sizes = f"{hit.shape('wanted')} and got {hit.shape('got')}" if hit["got"] else "another shape"
    return f"the RNN needs a hidden state of {sizes}"


@on("argument should be a 1D CPU int64 tensor, but got {n:int}D cpu")
def lengths_of_another_rank(hit: Hit) -> Diagnosis:
    return ShapeMismatch.likely("`lengths` is not a one-dimensional tensor", "pass `lengths.view(-1)`")


@on(
    "shape of the mask {...60} does not match the shape of the indexed tensor",
    "cannot be broadcast to indexing result of shape",
    "indexing tensors could not be broadcast together",
    "the number of sizes provided ({n:int}) must be greater or equal to the number of dimensions",
    "split_with_sizes expects split_sizes to sum exactly to",
    "does not broadcast with previously seen size",
    "operands do not broadcast with remapped shapes",
    "the number of subscripts in the equation",
    "Size does not match at dimension",
    "to be {smaller|no larger} than self",
    "Attempting to broadcast a dimension of length",
    "The shape of the {2D|3D} attn_mask is",
    "was expecting embedding dimension of",
    "Input and output must have the same number of spatial dimensions",
    "{Attention mask|Attention weights} should be of size",
    "elements cannot be converted to Scalar",
    "only one element tensors can be converted to Python scalars",
    "returned an invalid gradient at index {n:int} - got",
    "Expected input to be 2{D|-D} or 3",
    "size of dimension does not match previous size",
    "source tensor shape must match self tensor shape",
    "Number of indices ({n:int}) should be equal to source.size",
    "Input {height|width|image size} ({...12}) doesn't match model",
    "Shape mismatch, can't divide axis of length",
    "grid_sampler(): expected {4D|grid and input to have same batch size}",
)
def other_sizes(hit: Hit) -> Diagnosis:
    return ShapeMismatch.unexplained("the operands' shapes do not fit this operation").hedged()


@on_unknown
def said_not_to_fit(hit: Hit) -> Diagnosis | None:
    """Libraries and projects compare shapes themselves. NumPy's errors are plain bugs, and stay unrecognized."""
    error = hit.error
    if not error or error.name not in ("ValueError", "RuntimeError", "AssertionError", "Exception", "EinopsError", ""):
        return None
    text = error.message[:300]
    shows_two = error.name == "AssertionError" and len(set(re.findall(r"torch\.Size\(\[[\d, ]+", text))) == 2
    says_so = (shows_two or re.search(_SAYS_SHAPES_DIFFER, text)) and not re.search(_OTHER_SIZES, text)
    if not (says_so or (not text and re.match(_ASSERTS_A_SHAPE, hit.code))):
        return None
    message = "two shapes or sizes that have to agree do not"
    return ShapeMismatch.unexplained(message).hedged().ranked(Standing.WEAK)


@on("view size is not compatible")
def view_of_strided_memory(hit: Hit, advice: str = "replace `.view(` with `.reshape(` on this line") -> Diagnosis:
    message = "the tensor's elements are not stored in order, as happens after `transpose`, `permute` or slicing"
    return NonContiguousView.certain(message, advice)


@on(
    "input is not contiguous",
    "You are trying to save a non contiguous tensor",
    "rnn: {hx|cx} is not contiguous",
    "{tensor has|Tensors must} {to be|be} contiguous",
    "must be contiguous",
    "Tensors {for P2P |}must be non-overlapping and dense",
)
def not_contiguous(hit: Hit) -> Diagnosis:
    if hit.within("distributed_c10d", 3):
        advice = "pass `y = x.contiguous()`; if the call writes its result there, copy it back with `x.copy_(y)`"
        return view_of_strided_memory(hit, advice)
    if ".view(" in hit.code:
        return view_of_strided_memory(hit)
    return view_of_strided_memory(hit, "call `.contiguous()` on it first")
