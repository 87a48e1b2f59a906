"""Labels, tokens and indices out of range."""

import re
from dataclasses import replace

from torchtriage.catalogue.values.assertions import asserted
from torchtriage.catalogue.values.numerics import NOT_PROBABILITIES
from torchtriage.engine import commands
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized

OUT_OF_BOUNDS = (
    "index {index:int} is out of bounds for dimension {dim:int} with size {size:int}",
    "index {index:int} is out of range for dimension {dim:int} (of size {size:int}",
    "index {index:int} out of range for tensor of size",
    "is out of bounds for dim{ension|} with size",
    "index is out of bounds for dim",
    "INDICES element is out of DATA bounds",
    '&& "index out of bounds"',
    "scatter gather kernel index out of bounds",
    "indexValue >= 0 && indexValue <",
    "dstIndex < dst{Add|Copy|Fill}DimSize",
    "Invalid index in {gather|scatter}",
    "Assertion `index out of bounds: 0 <=",
    "linearIndex.max() <",
    "indexAtDim < data.baseSizes[dim]",
    "index >= -sizes[i] && index < sizes[i]",
    "-sizes[i] <= index && index < sizes[i]",
    "idx_dim >= 0 && idx_dim < index_size",
    "exceeds dimension size",
    "indices in 'edge_index' {point to valid|that are larger than}",
)
_EMBEDDING = r"embed|\bw[tp]e\b|tokeniz|vocab"
_LANGUAGE_MODEL = r"transformers|\b(?:gpt|bert|llama|t5|llm|qwen|token|prompt|sequence length)"
_CLASS_COUNT = r"\b(?:n(?:um)?_?class(?:es)?|classes|multi-?class|labels? (?:start|range|go|run|are))"
_CLASS_LOSS = r"nll_loss|cross_entropy\(|NLLCriterion|(?i:(?:dice|ce|focal|cls)_?loss\()"
_SAYS_NO_SUCH_CLASS = r"""(?xi)
      \b(?:invalid|unexpected)\ (?:category_id|labels?)\b | \bclass=\d+.{0,40}only\ has\ \d+\ classes
    | \b(?:labels?|class\ (?:id|index))\b.{0,60}\b(?:exceeds?|out\ of\ range|(?:larger|greater)\ than.{0,30}classes)
"""
_ADDED_TOKENS = r"add(?:ed|_)?(?: \w{1,10})?[ _](?:special[ _])?tokens?"
_TOO_LONG = "longer than the specified maximum"


class LabelOutOfRange(Diagnosis, id="label-out-of-range"):
    """A class label is outside the model's classes.

    With C outputs, labels run from 0 to C - 1. Labels that start at 1, masks that hold 255 and a head sized for another
    dataset all break this. On a GPU the error appears at some later line.
    Fix: Compare the labels' minimum and maximum with the number of outputs; set `ignore_index` for unlabelled values.
    """

    setting = "set the config's `num_classes` (`nc`, `num_labels`) to cover every label, counting from 0"


class EmbeddingIndexOutOfRange(Diagnosis, id="embedding-index-out-of-range"):
    """An id is outside an embedding table.

    Tokens were added without resizing the table, the tokenizer belongs to another model, or a sequence is longer than
    the position table. On a GPU this often shows up as a cuBLAS error.
    Fix: Resize the table to the vocabulary, and truncate sequences to the model's limit.
    """

    setting = "use the model's own tokenizer, resize the embeddings after adding tokens, and lower the maximum length"

    @classmethod
    def noticed_by(cls, library: str, hit: Hit) -> Diagnosis:
        return cls.likely(
            f"an id outside an embedding table failed a kernel, and {library} was the next to notice",
            commands.reproduce(hit, "get the true line, the value and the limit") or commands.locate(hit),
        )


class IndexOutOfBounds(Diagnosis, id="index-out-of-bounds"):
    """An index is outside its tensor.

    Indexing, `gather` or `scatter` got a position that does not exist. GPU kernels run asynchronously, so the traceback
    shows a later line, sometimes with an unrelated error.
    Fix: Find the true line with `torchtriage run --locate`, then compare the indices with the tensor's shape.
    """


_BAD_LABEL = LabelOutOfRange.certain("a class label is outside the classes that the model outputs")
_BAD_ID = EmbeddingIndexOutOfRange.certain("an id is outside an embedding table")
_BAD_INDEX = IndexOutOfBounds.certain("an index is outside the tensor that it selects from")
_INDEX_ADVICE = (
    "compare the indices' minimum and maximum with the tensor's shape; a lost axis can also make it too short. "
    "On a new data set, the index is often a class label that reaches the configured number of classes"
)


@on(
    "Target {label:int} is out of bounds",
    "Target {label:int} out of bounds",
    "t >= 0 && t < n_classes",
    "cur_target >= 0 && cur_target < n_classes",
    "Class values must be {smaller than num_classes|non-negative}",
    "target_k >= 0 && target_k < dim",
    "target index is out of bounds",
    "Detected more unique values in `target` than",
    "highest label in `target` should be smaller",
    "Label class {label:int} exceeds {nc=|dataset class count}",
)
def label(hit: Hit) -> Diagnosis:
    value, diagnosis = hit["label"], _BAD_LABEL
    advice = "with C outputs, labels run from 0 to C - 1: compare `labels.min()` and `labels.max()` with the last layer"
    if value in ("255", "-1"):
        advice = f"if {value} marks unlabelled items, pass `ignore_index={value}` to the loss; else remap the labels"
    if value:
        diagnosis = LabelOutOfRange.certain(f"the label {value} is outside the classes that the model outputs")
    return asserted(hit, diagnosis.advising(advice))


@on_unknown
def said_to_be_no_class(hit: Hit) -> Diagnosis | None:
    """Frameworks compare the annotations with the configured classes."""
    if not (hit.error and re.search(_SAYS_NO_SUCH_CLASS, hit.error.opening)):
        return None
    return label(hit).hedged().ranked(Standing.WEAK)


@on(
    "srcIndex < srcSelectDimSize",
    "index out of range in self",
    "index out of range: Tried to access index {index:int} out of table",
    "index out of range at {...200}THTensor",
)
def table_lookup(hit: Hit) -> Diagnosis:
    """Embedding and `index_select` share these kernels and messages. Embedding is by far their commoner caller."""
    selects = hit.within(r"index_select", 2) or (hit.case.reported(r"\.index_select\(") and not hit.frames)
    if selects and not hit.within(r"F\.embedding|torch\.embedding", 2):
        return index(hit)
    truncate = "truncate sequences to the model's maximum length"
    diagnosis = _BAD_ID.advising(
        "check `ids.max()` against `num_embeddings`: resize the table after adding tokens "
        f"(`resize_token_embeddings`), and {truncate}"
    )
    if hit.within(r"(?i)position|\bwpe\b|pos_emb", 5) or hit.case.said(_TOO_LONG):
        diagnosis = EmbeddingIndexOutOfRange.certain("a position id is beyond the position table", truncate)
    return asserted(hit, diagnosis if hit.case.mentions(_EMBEDDING) else diagnosis.hedged())


@on("vectorized gather kernel index out of bounds")
def vectorized_gather(hit: Hit) -> Diagnosis:
    """This kernel serves plain indexing as well."""
    return table_lookup(hit) if hit.case.mentions(f"{_EMBEDDING}|{_LANGUAGE_MODEL}") else index(hit)


@on(*OUT_OF_BOUNDS)
def index(hit: Hit) -> Diagnosis:
    if hit.within(r"one_hot|onehot", 2):
        message = "a label is outside the one-hot encoding's classes"
        return asserted(hit, LabelOutOfRange.likely(message, "labels must run from 0 to `num_classes - 1`"))
    sizes = f"index {hit['index']} is used on dimension {hit['dim']}, which has size {hit['size']}"
    return asserted(hit, (IndexOutOfBounds.certain(sizes) if hit["size"] else _BAD_INDEX).advising(_INDEX_ADVICE))


@on("selected index k out of range", "k not in range for dimension")
def top_k(hit: Hit) -> Diagnosis:
    message = "`topk` asks for more entries than the dimension has"
    return IndexOutOfBounds.certain(message, "keep `k` within it, as in `min(k, x.size(dim))`")


@on("device-side assert triggered", "cudaErrorAssert", "cuda runtime error (59)")
def assertion_not_shown(hit: Hit) -> Diagnosis:
    """Without the kernel's own message, the place where the error surfaced is the only clue."""
    message = "a GPU kernel's assertion failed, but its own message, printed before the traceback, is not here"
    test, suspect = commands.locate(hit), _suspect(hit)
    if suspect:
        diagnosis = suspect.hedged().advising(test).noting(message).ranked(Standing.WEAK)
    else:
        diagnosis = Unrecognized.undecided(message, test, _BAD_LABEL, _BAD_ID, _BAD_INDEX, NOT_PROBABILITIES)
    return replace(diagnosis, asynchronous=True)


def _suspect(hit: Hit) -> Diagnosis | None:
    """Return the fault that the innermost frames, or the report's words, point to."""
    in_class_loss = hit.within(_CLASS_LOSS, 3) and not hit.within("binary_cross", 2)
    if in_class_loss or "NLLCriterion" in hit.message or hit.case.reported(_CLASS_COUNT):
        return _BAD_LABEL
    if hit.within(r"binary_cross_entropy\(|multinomial", 2) or hit.case.said("BCECriterion.cu"):
        return NOT_PROBABILITIES
    if hit.within(r"\.scatter_(?:add_)?\(|one_hot\(", 1):
        return _BAD_INDEX.advising(_INDEX_ADVICE)
    in_lookup = hit.within(r"(?:F|torch)\.embedding\(|\+ position_embeddings", 2)
    return _BAD_ID if in_lookup or hit.case.reported(_ADDED_TOKENS) or hit.case.said(_TOO_LONG) else None
