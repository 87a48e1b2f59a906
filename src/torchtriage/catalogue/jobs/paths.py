"""Files and folders that are not where the job looks, or that it cannot write."""

import os
import re
from pathlib import Path

from torchtriage.catalogue.checkpoints.state_dicts import CheckpointModelMismatch
from torchtriage.catalogue.jobs.shell import STARTS_A_PROCESS, complaint, missing_command, windows_line_ends
from torchtriage.engine.case import LONGEST_HEADLINE, Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.engine.wording import LinePattern
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized
from torchtriage.model.report import Fix

_PATH = r"""(?x)
      (?<!\w)b?(?P<quote>['"`])(?P<quoted>[^'"`]{1,400})(?P=quote)
    | (?<![^\s(\[=:])['"]?
      (?P<bare>(?:[A-Z]:)?[^\s'"`,:()\[\]]{0,200}(?:[/\\][^\s'"`,:()\[\]]{0,200}|\w\.[a-z]\w{1,11}\b))
"""
_A_LOGGERS_PLACE = r"\S{1,200}\.py:\d{1,6}\b"
_ABSENT = r"""(?xi)
      (?:not|n't|unable\ to)\ (?:exist|be\ found|found|find|locate|present\ in)
    | not\ an?\ (?:valid\ |checkpoint\ )?(?:dir|folder|file)
    | 不存在 | 找不到 | \bplease\ (?:download|(?:set\ ?up|prepare)\ the\ data)
    | (?:unable\ to|cannot|can't)\ open\ (?!.{0,300}(?:lock|denied))
    | \bno\ (?:\w{1,20}\ )?(?:checkpoint|model|weight|config|mask)s?\ (?:files?\ |or\ \w+\ \w+\ )?found
    | \w\.[a-z]{2,11}\ (?:is\ )?missing\b | path\ to\ an\ existing | \bno\ \w+\ folder\ available | \bexpected\ to\ find
"""
_ABOUT_A_FILE = r"""(?xi)
      \b(?:files?|path|dir(?:ectory)?|folder|root|checkpoints?|download)\b
    | \b(?:dataset|model|weights?)\ (?:\S{1,80}\ )?(?:was\ |is\ )?not\ found(?!\ in\ (?!\S*[/\\]))
    | \b(?:find|setup)\ (?:a\ |the\ )?dataset | \bno\ (?:\w{1,20}\ )?(?:model|mask)s?\ (?:or\ \w+\ \w+\ )?found
    | (?<![\w)])(?:[.~]{0,2}/|[A-Z]:\\)\w | /[\w.-]{1,80}/ | \.(?:ya?ml|json|txt|csv|pth?|ckpt|pkl|np[yz]|bin|jpg|png)\b
    | \.(?:py|dat|onnx|safetensors|h5|ply)\b
"""
_ABOUT_SOMETHING_ELSE = r"""(?xi)
      find\ (?:module|-l) | <module\s | install(?!ation) | \b(?:key|column|class|attribute)\b
    | https?: | shared\ object | fatal\ error
"""
# What is missing there belongs to an installation, a compiler's cache or the system, and not to the job.
_NOT_THE_JOBS = r"""(?x)
      (?:site|dist)-packages(?!.*/(?:data|models?|weights|checkpoints)/.*\.(?!py)\w+$)
    | \.(?:so|dll|dylib|pyd|cubin|h|o|obj)\b | \bnvcc\b | \bcuda[^/\\]{0,8}[/\\] | ://
    | ^/(?:proc|sys|dev)/(?!shm/\w+/) | \.triton | torchinductor | torch_extensions | pymp- | /psm_ | /mp-
    | pip-(?:install|build)
"""
_GOES_ON = (
    r"(?i)\b(?:exec\w*|info|warn\w*|using|creat\w+|skip\w*|download\w*|scratch|default|command|version|module)\b"
    r"|^(?!error)(?:/bin/)?\w+: "
)
# insightface asserts that it has found a detector among the files of its models' folder.
_ASSERTS_A_FILE = (
    r": assert (?!not ).{0,80}(?:exists|is_?file|is_?dir)\(|/face_analysis\.py:__init__: assert 'detection'"
)
_ITS_TYPES = ("FileNotFoundError", "NotADirectoryError", "MissingConfigException")
_OF_CODE = ("AttributeError", "TypeError", "KeyError", "IndexError", "NameError", "ImportError", "ModuleNotFoundError")
_NO_VOCABULARY = r"^not a string$|(?:PathLike object|PathLike or integer), not NoneType"
_WHOLE_MODEL = "download the whole model again: its folder lacks `tokenizer.model`, `vocab.json` or `merges.txt`"
_WRITING = r"""save|dump|\.to_csv|mkdir|write|open\(.{0,200}['"][wa]b?\+?['"]"""
_PLACEHOLDER = r"(?i)path[/_ -]to\b|(?<![a-z])your[_ /-]|<\w[\w -]*>|\bxxx"
_NEAR = 12  # characters between a path and the words that say that it is absent, as in "' file is "
_MOST_LISTED, _MOST_COMPARED = 5, 2000  # names of a folder: a data set's may hold millions
_MAKE_ROOM = "see which with `df -h` and `quota`; delete old checkpoints, or move the output, `HF_HOME` and `TMPDIR`"
_HOW_TO_GET = (
    (r"\.(?:pth?|ckpt|safetensors|bin|onnx|gguf)$|(?i:checkpoint|weights|pretrained)",
     "download the weights to that place, or run the training that saves them"),
    (r"\.(?:pkl|npy|npz|h5|hdf5|cache|lmdb|idx)$",
     "such a file is often generated: run the project's data preparation (preprocessing) first, or download it"),
    (r"\.(?:py|sh|ya?ml|toml|cfg|ini)$|requirements",
     "check the name, and that this version of the project has the file: it may have been moved or renamed"),
    ("", "download or prepare it, and check the layout of its folders against the project's instructions"),
)  # fmt: skip


class PathMissing(Diagnosis, id="path-missing"):
    """A script, a data set, a checkpoint or a configuration is not where the job looks.

    A relative path starts at the working directory, not at the script. Projects also keep their authors' own paths in
    their settings, and leave data and weights to be downloaded or generated. Under `run`, the finding says what exists.
    Fix: Start the job from the folder that it expects, correct the path, or fetch the file.
    """

    of_any_framework = True


class DiskFull(Diagnosis, id="disk-full"):
    """A disk or a quota is full.

    Checkpoints, and the caches of models and data sets in the home folder, are what usually fills it.
    Fix: Free some space, or move the output, `HF_HOME` and `TMPDIR` to a larger disk.
    """


def missing_path(hit: Hit, path: str, *advice: str) -> Diagnosis:
    """Return the diagnosis for a path, which may be unknown. `advice` replaces the general way to get it."""
    if "directory: ''" in hit.message:
        return PathMissing.likely("a path is empty", "look for an unset shell variable, or `dirname` of a bare name")
    path = path.replace("\\\\", "\\")
    if not advice:
        advice = (next(text for pattern, text in _HOW_TO_GET if re.search(pattern, path)),)
    if hit.within(_WRITING, 1) or re.search(_WRITING, hit.code) or "Parent directory" in hit.message:
        advice = ("if the program writes there, create the folder first: `os.makedirs(folder, exist_ok=True)`", *advice)
    if re.search(_PLACEHOLDER, path):
        where = "this is an example's placeholder: put the real path in the config or the arguments"
    elif re.search(r"^~|/~/|\$[{A-Za-z]", path):
        where = "nothing expanded its `~` or `$`: give the absolute path"
    elif re.search(r"\\(?:[ntr]|x0[78bc])", path) and re.search(r"^[A-Z]:.*\\\\", hit.message.partition("'")[2]):
        where = "Python read a backslash as an escape: write the path with `/`"
    elif re.match(r"[/\\]|[A-Za-z]:", path):
        where = (
            "correct the path in the config or the arguments (in a container, mount it); if you gave a "
            "relative one, `cd` to the working directory that the project expects"
        )
    else:
        where = (
            "a relative path starts at the working directory: `cd` to the folder that the project expects, "
            "or put the absolute path in the config or the arguments"
        )
    message = f"`{path[:LONGEST_HEADLINE]}` does not exist" if path else "a file that the job needs does not exist"
    here = _what_exists(hit, Path(path)) if path and hit.case.log.origin.command else None
    return PathMissing.likely(message, where, *advice).noting(here)


def _what_exists(hit: Hit, path: Path) -> str | None:
    """Return a note on what this machine has in place of the path."""
    from difflib import get_close_matches
    from itertools import islice

    scripts = [Path(frame.file).parent for frame in hit.frames if frame.package is None][:1]
    try:
        if path.exists():
            return "it exists now, seen from the directory in which the command was started"
        if path.is_symlink():
            return f"it is a link to `{os.readlink(path)}`, which is gone"
        for folder in (*scripts, *(script.parent for script in scripts), Path("..")):
            if (folder / path).exists():
                return f"it exists under `{folder.resolve()}`, but the command was started in `{Path.cwd()}`"
        folder = next(parent for parent in path.parents if parent.is_dir())
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in islice(entries, _MOST_COMPARED) if entry.name[0] != ".")
    except (OSError, ValueError, StopIteration):
        return None
    wanted = path.relative_to(folder).parts[0]
    lacks = f"`{folder.resolve()}` has no `{wanted}`"
    if similar := [name for name in names if name.lower() == wanted.lower()] or get_close_matches(
        wanted, names, 1, 0.75
    ):
        return f"{lacks}, but has `{similar[0]}`"
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return f"{lacks}; it holds {', '.join(names[:_MOST_LISTED]) or 'nothing'}{more}"


def path_in(text: str) -> str:
    """Return the first path in a message, or ""."""
    found = re.search(_PATH, re.sub(_A_LOGGERS_PLACE, "", text[:1000]))
    return (found["quoted"] or found["bare"].rstrip(".!")) if found else ""


@on_unknown
def file_not_found(hit: Hit) -> Diagnosis | None:
    """Every project has its own words for this, but they all say that a file is absent."""
    error = hit.error
    if not error:
        return None
    text = error.message.partition("\n")[0][:1000] or error.message[:1000]
    if hit.within(STARTS_A_PROCESS, 2) or ("[WinError 2]" in text and not path_in(text)):
        return missing_command(hit, path_in(text)) if error.name == "FileNotFoundError" else None
    if re.search(_NO_VOCABULARY, text) and hit.within(r"tokeniz|sentencepiece", 3):
        return missing_path(hit, "", _WHOLE_MODEL).noting("the tokenizer found no vocabulary file, and opened None")
    text = next((line for line in error.message[:1000].splitlines() if "No such file" in line), text)
    in_own_words = error.name not in _OF_CODE and re.search(_ABSENT, text) and re.search(_ABOUT_A_FILE, text)
    says_so = in_own_words or "no such file" in text.lower()
    is_a_path = re.fullmatch(r"\S*[/\\]\S+\.\w{2,5}", text) and (not hit.code or "is not None" in hit.code)
    asserts = error.name in ("AssertionError", "") and (is_a_path or hit.within(_ASSERTS_A_FILE, 1))
    if not (says_so or asserts or error.name in _ITS_TYPES):
        return None
    text = re.sub(r"(?i)(?:try|please) download.*", "", text)  # where to get it, and not what failed
    path = path_in(text)
    if re.search(_NOT_THE_JOBS, path) or re.search(_ABOUT_SOMETHING_ELSE, text):
        return None
    return missing_path(hit, path).ranked(Standing.WEAK)


@on(
    "No such file or directory",
    "does not exist",
    "doesn't exist",
    "not found",
    "Missing file",
    "{Can't|Cannot|Could not} find",
    "can't open/read file",
    "cannot find the {path|file} specified",
    in_long_logs=False,
)
def reported_absent(hit: Hit) -> Diagnosis | None:
    """People often quote a message without its exception. In a job's log, such lines are mostly harmless."""
    case, text = hit.case, hit.line.opening
    if case.is_job_log or case.timelines.have_steps or hit.is_warning or any(error.type for error in case.log.errors):
        return None
    if (
        re.search(_NOT_THE_JOBS, text)
        or re.search("editable mode|command not found", text)
        or re.search(_GOES_ON, text.replace("INFO", "") if "[Errno" in text else text)
    ):
        return None
    if "[WinError 2]" in text and not path_in(text):  # a file's error would name the file
        return missing_command(hit, "")
    path = path_in(text)
    is_subject = hit.match.column - (text.find(path) + len(path)) <= _NEAR  # and not a script that a sentence names
    is_path = re.search(r"[/\\]|\w\.\w", path) and re.search("[A-Za-z]", path) and f"{path}(" not in text
    is_named = (is_subject and is_path) or "the path specified" in text
    return missing_path(hit, path).ranked(Standing.WARNING) if is_named else None


@on(
    LinePattern("can't open file", r"can't open file '(?P<path>[^']{1,400})': \[Errno 2\]"),
    LinePattern("Could not open requirements", r"Could not open requirements file: .{1,60}: '(?P<path>[^']{1,400})'"),
    LinePattern("Unable to open file", r"sbatch: error: Unable to open file (?P<path>\S{1,400})"),
)
def script_not_found(hit: Hit) -> Diagnosis | None:
    if "/pip-install-" in hit["path"]:  # a package's source archive lacks it
        return None
    return complaint(hit, missing_path(hit, hit["path"]), Standing.WEAK)


@on(
    LinePattern(
        ": No such file or directory",
        r"(?:^-?(?:ba|z)?sh|: line \d{1,6}): (?:cd: |source: )?(?P<path>[^\s:]{1,400}): No such file or directory",
    ),
    LinePattern("sh: 0: ", r"sh: 0: (?:Can't|cannot) open (?P<path>[^\s:]{1,400})"),
    LinePattern("can't cd to", r": cd: can't cd to (?P<path>\S{1,400})"),
)
def not_found_by_the_shell(hit: Hit) -> Diagnosis | None:
    if "\\r" in hit["path"]:
        return windows_line_ends(hit)
    return None if re.search(_NOT_THE_JOBS, hit["path"]) else complaint(hit, missing_path(hit, hit["path"]))


@on(
    "Repo id must be in the form 'repo_name' or 'namespace/repo_name': '{path:text}'. Use",
    "Repo id must use alphanumeric chars{...200}length is 96: '{path:text}",
    "Incorrect path_or_model_id: '{path:text}'. Please",
    "Repo id must {be in the form|use alphanumeric chars}",
)
def folder_taken_for_a_repository(hit: Hit) -> Diagnosis:
    advice = "download the model to that folder, or pass its id on the Hub (`owner/name`)"
    diagnosis = missing_path(hit, hit["path"].rstrip("'."), advice).explaining(text="Can't (?:load|find)")
    return diagnosis.noting("no such local folder was found, so the name was tried as an id on the Hub")


@on(
    "Error no file named",
    "was not found in model name list{...300}We assumed",
    "does not appear to have {a file|files} named",
    "Can't find {'adapter_config.json' at|weights for}",
    "Can't load {config|weights|tokenizer} for '{...200}'. Make sure that",
    "make sure you don't have a local directory with the same name",
)
def incomplete_model_folder(hit: Hit) -> Diagnosis:
    file = re.search(r"(?:named |find ')([\w./-]{0,100}\w)", hit.message)
    lacking = f"`{file[1]}`" if file else "the files that `from_pretrained` needs"
    return PathMissing.likely(
        f"the model's folder or repository is not there, or lacks {lacking}",
        "point the path at the folder that holds `config.json` and the weights, or download the whole model again",
        "if it is an id on the Hub that exists, the Hub is out of reach: check the network, or set `HF_ENDPOINT`",
        "a LoRA checkpoint holds only the adapter: load its base model first, or merge the two",
    ).ranked(
        Standing.NOTICE if "while trying to fetch" in hit.message else Standing.WEAK
    )  # diffusers then tries `.bin`


@on("Unrecognized model in {...400}Should have a `model_type` key in its config.json")
def not_a_transformers_folder(hit: Hit) -> Diagnosis:
    return Unrecognized.undecided(
        "the folder has no `config.json` that names a model of transformers",
        "list the folder: it needs `config.json`, with `model_type`, beside the weights",
        incomplete_model_folder(hit),
        CheckpointModelMismatch.possibly("the model is another library's, and needs that library's loader"),
    )


@on("[E050] Can't find model '{name:word}'", "Resource {name:word} not found.{...40}NLTK Downloader")
def resource_not_downloaded(hit: Hit) -> Diagnosis:
    tool = "spacy download" if "E050" in hit.message else "nltk.downloader"
    command = f"python -m {tool} {hit['name']}" if re.fullmatch(r"\w+", hit["name"]) else None
    return PathMissing.certain(f"`{hit['name']}` has not been downloaded", Fix("download it", command))


@on(
    "NO_SUCHFILE : Load model from {path:text} failed",
    # libsndfile's words for any file that it cannot open
    LinePattern(": System error", r"Error opening '(?P<path>[^']{0,400})': System error"),
    "Value not in list: {ckpt|lora|vae|unet|clip|model|control_net}_name{|1|2}: '{path:text}' not in [",
)
def not_among_the_files(hit: Hit) -> Diagnosis:
    if "Value not in list" in hit.message:
        return missing_path(hit, hit["path"], "put it into ComfyUI's `models` folder, or choose another in the node")
    return missing_path(hit, hit["path"]).ranked(Standing.WEAK)


@on("Dataset not found{ or corrupted|}. You can use download=True")
def not_downloaded(hit: Hit) -> Diagnosis:
    message = "the data set is not under its `root` folder, or is incomplete"
    return PathMissing.certain(
        message, "pass `download=True`, or correct `root`, which starts at the working directory"
    )


@on("images not found{...12}missing path '{path:text}", "Dataset not found{...12}missing path{s|} [{path:text}")
def yolo_dataset(hit: Hit) -> Diagnosis:
    advice = "in the data set's YAML, make `path`, `train` and `val` absolute: Ultralytics starts at its `datasets_dir`"
    return missing_path(hit, hit["path"].partition("'")[0], advice)


@on("[Errno 28] No space left on device", "Disk quota exceeded", "Not enough disk space. Needed", "kind: StorageFull")
def disk_full(hit: Hit) -> Diagnosis | None:
    if not hit.error or not hit.case.may_be_torch or hit.within(r"multiprocess\w*/|shared_memory", 3):
        return None
    return DiskFull.certain("a disk or a quota is full", _MAKE_ROOM).explaining(text="write|unexpected pos")


@on("PytorchStreamWriter failed writing file", "] . unexpected pos {written:int} vs")
def checkpoint_not_written(hit: Hit) -> Diagnosis:
    """`torch.save` does not pass on why a write failed."""
    message = "`torch.save` could not write the whole file, as a rule because a disk or a quota is full"
    return DiskFull.likely(message, _MAKE_ROOM).ranked(Standing.WEAK)
