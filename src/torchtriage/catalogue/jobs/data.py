"""Data sets without samples, and samples that cannot be read."""

import re

from torchtriage.catalogue.jobs.paths import PathMissing, missing_path, path_in
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.model.diagnosis import Diagnosis, Standing

_IN_DATA_CODE = r"(?i)data_?(?:set|loader)|sampler|/data/"
_SAYS_EMPTY = r"""(?xi)
      \b(?:no|0|zero)\ (?:(?:valid|training|input|audio|image)\ )?(?:image|sample|label|data|file|example|video)s?
      \ (?:or\ \w{1,12}\ )?(?:were\ |was\ )?(?:found|in\b|loaded|available)
    | \b(?:found|contains)\ (?:no|0)\ (?:valid\ )?(?:image|sample|file|data)
    | \b(?:data\ ?(?:set|loader)|(?:train|val)\w{0,8}\ set)\b.{0,80}\b(?:is|be)\ (?:empty|too\ small)
    | \b(?:empty|too\ small)\ data\ ?(?:set|loader) | 数据集(?:过小|为空)
"""
_SAYS_UNREADABLE = r"""(?xi)
      (?:fail(?:ed)?\ to|unable\ to|can(?:no|')t|could\ ?n[o']t|error)\ (?:read|load|decod|open|fetch)\w{0,3}
      \ (?:the\ )?(?:(?:image|audio|video)\b(?!\ (?:proc|enc|ext|model))|\S{1,300}\.(?:jpe?g|png|wav|mp[34]|avi)\b)
"""
_DECODERS_ERRORS = (
    "JSONDecodeError",
    "BadZipFile",
    "UnpicklingError",
    "EOFError",
    "ParseError",
    "ParserError",
    "ReadError",
)
# What NumPy, torch and Python say of an empty collection.
_OF_NOTHING = r"need at least one array|non-empty (?:list of )?Tensor|empty (?:sequence|range)|No objects to concat"
_COUNTED = (
    r"(?i)[/%] ?(?:float\()?(?:len\([\w.]{0,40}(?:loader|data|_dl|paths|files)|[\w.]{0,40}(?:per_epoch|num_batches))"
)
_READS_DATA = (
    r"(?i)(?:dataset[^:]{0,80}|(?:data|preprocess|provider)\w{0,20}\.py):\w{0,20}(?:init|load|serial|preprocess)"
)
_OF_A_LOOP = r"'(?:batch|batch_idx|i_batch|step|data_i|it|iteration)'"  # what only a loop's first turn would have set
_LOG_THE_FILE = "print the path in `__getitem__` with `num_workers=0` to find the file, then replace or remove it"


class DatasetEmpty(Diagnosis, id="dataset-empty"):
    """The data set has no samples, or too few for one batch.

    A wrong folder, an extension or a class name that does not match, or a filter leaves nothing and raises nothing. The
    error comes later, from the sampler or a division. With `drop_last`, less than one batch is as good as none.
    Fix: Print `len(dataset)`, and check the path, the layout, the annotations and the filters.
    """

    outranks = (PathMissing,)


class DataUnreadable(Diagnosis, id="data-unreadable"):
    """A sample cannot be decoded.

    A file is cut short, is of another format than its name says, or is no sample at all, such as `.DS_Store`. OpenCV's
    `imread` returns None for it, and the next line fails.
    Fix: Find the file, and replace or remove it.
    """


@on(
    "num_samples should be a positive {integer|integeral} value, but got num_samples=0",
    "Found no valid file for the classes",
    "__len__() should return >= 0",
    "Found 0 {files|images} in subfolders of",
    "Couldn't find any class folder in",
    "datasets should not be an empty iterable",
    "doesn't contain any data files",
    "Instruction {...40} corresponds to no data",
    "is out of bounds for size 0",
    "There seems {not to be|to be not} a single sample in your epoch_iterator",
    "the resulting train set will be empty",
    "No samples found in dataset; perhaps you have fewer shards",
    "Make sure that your dataset has enough samples to at least yield",
    "Please pass `features` or at least one example when writing data",
    "`Dataloader` returned 0 length",
    "Total length of `{...30}` across ranks is zero",
    "No labels {found |}in {...300}{can not train|can not start training|training may not work}",
    "All labels empty in",
    "Cannot find {valid|sufficient} samples",
    "Cannot find valid image after",
    "No data found. Please verify arguments",
)
def no_samples(hit: Hit) -> Diagnosis | None:
    if "for size 0" in hit.message and "Invalid key" not in hit.message:
        return None
    advice = None
    if re.search("class folder|for the classes|subfolders", hit.message):
        advice = "`ImageFolder` needs a subfolder for each class, with images in it and no `.ipynb_checkpoints`"
    elif "Invalid key" in hit.message:
        advice = (
            "Trainer drops the columns that `forward` does not take: tokenize, or set `remove_unused_columns=False`"
        )
    elif "labels" in hit.message:
        advice = "YOLO needs a `labels` folder beside `images`, with a `.txt` for each; delete the old `.cache` files"
    elif hit.within(r"mm(?:engine|det|seg|pose|cv)"):
        advice = "check `data_root` and `ann_file`, and that `metainfo` names the annotations' classes exactly"
    elif hit.within(r"llama_?factory|llmtuner|trl/"):
        advice = "samples are dropped if their columns do not fit the format, or they exceed the maximum length"
    diagnosis = DatasetEmpty.certain(
        "the data set is empty: no samples were found, or all were filtered out",
        advice,
        "check the data path (a relative one starts at the working directory), the folders' layout, the file "
        "extensions, the annotations or split list, and that the preprocessing has run",
        "with too few samples, lower the batch size, use fewer GPUs, or turn `drop_last` off",
    ).explaining(PathMissing, text="division|empty|range|StopIteration|generating the dataset|NoneType")
    return diagnosis if hit.error else diagnosis.ranked(Standing.WARNING)


@on_unknown
def nothing_loaded(hit: Hit) -> Diagnosis | None:
    """A project says so in its own words, or its data code trips over an empty list."""
    error = hit.error
    if not error:
        return None
    text = error.opening
    tripped = (
        (re.search(_OF_NOTHING, text) and hit.within(_READS_DATA, 4))
        or (text.startswith("need at least one array") and not hit.frames)
        or (
            error.name == "ZeroDivisionError"
            and (re.search(_COUNTED, hit.code) or hit.within(rf"{_READS_DATA}|:__getitem__: .{{0,200}}%", 1))
        )
        or (
            error.name == "AssertionError"
            and re.match(r"assert len\(\S{0,40}(?:data|im|file)\S{0,40}\) ?(?:>|!=) ?0", hit.code)
        )
        or (error.name == "UnboundLocalError" and re.search(_OF_A_LOOP, text) and "+=" not in hit.code)
        or hit.within(r"data/distributed\.py:__iter__: assert len\(indices\)", 1)  # it cannot pad so few for the ranks
        or (error.name == "StopIteration" and re.search(r"next\(iter\(.{0,80}(?:load|dl)", hit.code))
    )
    diagnosis = no_samples(hit) if tripped or re.search(_SAYS_EMPTY, text) else None
    return diagnosis and diagnosis.hedged().ranked(Standing.WEAK)


@on(
    "cannot identify image file",
    "image file is truncated",
    "broken {PNG file|data stream when reading image file}",
    "unrecognized data stream contents when reading image",
    "Truncated File Read",
    "Error: Corrupt JPEG data",
    "could be decompression bomb DOS attack",
    "Unsupported image file. Only jpeg",
    "Error opening {...400}{Format not recognised|File contains data in an unknown format|Error in WAV file}",
    "file does not start with RIFF id",
    "not understood. Only 'RIFF'",
    "cannot find video stream with wanted index",
    "Invalid data found when processing input",
    "moov atom not found",
    "Parquet magic bytes not found in footer",
    "JSON parse error: ",
    "Unable to {synchronously |}open file ({truncated file|file signature not found}",
    "Failed to interpret file {...300} as a pickle",
)
def undecodable(hit: Hit) -> Diagnosis | None:
    if not hit.error:
        return None
    path = "" if "JSON" in hit.message else path_in(hit.error.message)
    path = path if re.search(r"\w\.\w{2,8}$", path) and not path.endswith((".cc", ".cpp")) else ""
    advice = "check it, and download it again or remove it from the data set" if path else _LOG_THE_FILE
    if "JSON" in hit.message:
        advice = "validate the file: it needs one JSON object on each line, and one type in each column"
    what = f"`{path}`" if path else "a file of the data set"
    return DataUnreadable.likely(
        f"{what} cannot be decoded: it is corrupt, truncated or of another format",
        advice,
        "`ImageFile.LOAD_TRUNCATED_IMAGES = True` makes Pillow accept it" if "is truncated" in hit.message else None,
    ).explaining(text="generating the dataset|JSON|decode")


@on_unknown
def not_read(hit: Hit) -> Diagnosis | None:
    """A project says so in its own words, or a decoder fails under its data code."""
    error = hit.error
    if not error or re.search(r"(?i)no such file|not (?:found|exist)|System error|install|ffmpeg", error.opening):
        return None
    in_a_dataset = error.name in _DECODERS_ERRORS and hit.within(r"(?i)dataset|:__getitem__", 8)
    decoding = in_a_dataset or error.name in ("LibsndfileError", "CouldntDecodeError", "UnidentifiedImageError")
    in_librosa = error.name == "NoBackendError"
    diagnosis = undecodable(hit) if decoding or in_librosa or re.search(_SAYS_UNREADABLE, error.opening) else None
    advice = "if every file fails, install `ffmpeg`" if in_librosa else "check that its path exists"
    return diagnosis and diagnosis.advising(advice).ranked(Standing.WEAK)


@on(
    "(-215:Assertion failed) {!_src.empty()|!ssize.empty()|!buf.empty()}",
    "'NoneType' object has no attribute '{shape|astype|copy|ndim|transpose}'",
    "'NoneType' object is not subscriptable",
)
def image_is_none(hit: Hit) -> Diagnosis | None:
    """`cv2.imread` raises nothing, and at most warns."""
    warned = hit.case.said("imread_('{path:text}'): can't open/read file")
    quoted = hit.case.log.lines[max(0, hit.match.first - 1)].opening  # people paste the line without its frame
    reads_images = re.search(r"imread|\b(?:img|image|im)\w{0,8}(?:\.(?:shape|astype|copy)|\[:)", hit.code or quoted)
    in_opencv = "215" in hit.message
    if not (in_opencv or warned or (reads_images and not hit.within(r"(?i)gradio|comfy|webui"))):
        return None
    if warned:
        return missing_path(hit, warned["path"]).citing(warned.evidence()).noting("`cv2.imread` returned None for it")
    return DataUnreadable.likely(
        "an image is None, which is what `cv2.imread` returns for a file that is missing or corrupt",
        f"{_LOG_THE_FILE}; if it is the first, check the data path and the extension",
    ).ranked(Standing.WEAK)


@on("codec can't decode byte")
def wrong_encoding(hit: Hit) -> Diagnosis | None:
    if not hit.within(_IN_DATA_CODE, 4) or not hit.case.may_be_torch or hit.within(r"subprocess|serialization", 4):
        return None
    advice = "open it with `encoding='utf-8'`, or set `PYTHONUTF8=1`"
    if "utf-8" in hit.message:
        advice = "save it as UTF-8, and check that it is not compressed, binary or cut short by its download"
    return DataUnreadable.likely("a data file is not in the encoding that it is read with", advice).ranked(
        Standing.WEAK
    )
