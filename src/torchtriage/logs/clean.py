"""Undo what terminals, log collectors and issue trackers do to lines."""

import re
from collections.abc import Iterator

from torchtriage.logs.records import json_record

# Colour codes, also as editors and syslog spell them, or with the escape character lost.
_ESCAPES = re.compile(
    r"(?:\x1b|␛|\^\[|#033|\\x1b|\\u001b|\\033|ESC)\[[0-9;?]{0,24}[A-Za-z]|\x1b\][^\x07\x1b]{0,512}(?:\x07|\x1b\\)"
    r"|\x1b\(B|\[(?:\d{1,3};){0,8}\d{1,3}m(?![s\]])|[\0\b\ufeff\u200b]"
)
_LOOK_ALIKES = str.maketrans("“”‘’：＜＞＝\xa0", "\"\"'':<>= ")
_AUTOLINK = re.compile(r"\[([\w.-]{1,100})\]\(https?://[\w.-]{1,100}/?\)")  # `libcudnn.so` looks like a host name
_ENTITIES = {"&quot;": '"', "&#39;": "'", "&lt;": "<", "&gt;": ">", "&nbsp;": " ", "&amp;": "&"}
_ESCAPED_TRACEBACK = re.compile(r'\\n\s{0,8}(?:File \\?"|[A-Za-z.]{0,40}Error: )|call last\):\\n')
_FRAME = r'File "[^"\n]{1,400}", line'
_GLUED = re.compile(
    rf"(?=Traceback ?\(most recent call|{_FRAME}|\[rank\d{{1,6}}\]:|terminate called after"
    r"|(?:Missing|Unexpected) key\(s\))"
    r"|(?<![^\s\]])(?=[\w./\\:-]{1,300}\.cuh?:\d{1,5}: )"
)
# A progress bar ends without a line break, so whatever is printed next shares its line.
_AFTER_A_BAR = re.compile(r"\| \d{1,12}/\d{1,12} \[[\d:]{5,12}<[^\[\]]{1,300}\](?=[|\s]{0,2}[A-Za-z])")
_GLUED_ERROR = re.compile(r"(?<=[\s)\]])(?=(?:[a-z_]\w{0,40}\.){0,6}[A-Z]\w{0,40}(?:Error|Exception): )")


def pieces(line: str) -> Iterator[tuple[str, str]]:
    """Yield the lines that a line of the file stood for. The first of a JSON record comes with its other fields."""
    fields = ""
    if line.startswith("{") and (record := json_record(line)) is not None:
        line, fields = record
    elif "\\n" in line and _ESCAPED_TRACEBACK.search(line):
        line = re.sub(r"\\([n\\\"'])", lambda escape: "\n" if escape[1] == "n" else escape[1], line)
    if 'File ""' in line:  # a table whose columns are not known
        line = line.replace('""', '"')
    if "[" in line or not line.isprintable():
        line = _ESCAPES.sub("", line)
    if not line.isascii():
        line = line.translate(_LOOK_ALIKES)
    if "](http" in line:
        line = _AUTOLINK.sub(r"\1", line)
    if line.count("%20") > 1 and "://" not in line:  # copied from an address bar
        line = line.replace("%20", " ")
    if "&" in line:
        for entity, character in _ENTITIES.items():
            line = line.replace(entity, character)
    for piece in line.rstrip("\r\n").replace("\r\n", "\n").replace("\r", "\n").split("\n"):
        yield piece.rstrip(), fields
        fields = ""


def unglued(line: str) -> list[str]:
    """Put back the breaks after a progress bar, and before the parts of a traceback that share a line."""
    if "<" in line and (bar := _AFTER_A_BAR.search(line)):
        return [*_split_errors(line[: bar.end()]), *_split_errors(line[bar.end() :])]
    return _split_errors(line)


def _split_errors(line: str) -> list[str]:
    if not ("Traceback" in line or 'File "' in line or ".cu" in line or "]:" in line or "key(s)" in line):
        return [line]
    parts = _GLUED.split(line)
    if len(parts) > 1 and not parts[0].strip(" \t>*`-+|"):
        parts[:2] = [parts[0] + parts[1]]
    return [
        piece
        for part in parts
        for piece in (_GLUED_ERROR.split(part, maxsplit=1) if part.lstrip().startswith('File "') else [part])
    ]


def is_broken_frame(line: str) -> bool:
    """Whether a frame's heading was wrapped, and goes on in the next line."""
    line = line.strip()
    return line == "File" or (
        line.startswith('File "') and (line.count('"') == 1 or line.endswith((",", " line", " in")))
    )
