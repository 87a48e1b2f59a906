"""The sign of failure that a line gives, once its level and its kind are taken into account."""

import re

from torchtriage.engine.signs.forms import SIGNS, TROUBLE, Sign, Weight
from torchtriage.model.log import Line

_START, _END = 700, 300  # of a long line, where its level and its verdict stand
# A record's level is its writer's own judgement. A tracker's error is seldom the job's.
_MILD = re.compile(r"(?:(?!ERROR|[Ff]ailed).){0,160}?(?<![\w=])(?:(?i:warn(?:ing)?)|INFO|DEBUG)\b|wandb: ")
_RETRY = re.compile(r"(?i)\b(?:retrying|will retry|trying again|retry loop)\b")
_LIBRARY_WARNING = re.compile(r"[a-z]Warning: |^\W{0,2}(?:NeMo )?W ?\d{1,4}[ -]|^:? ?[IW] \S{1,200}:\d")
_HARMLESS = re.compile(
    r"""
      \b(?:ignor(?:ed|ing)|can\ ignore|fall(?:s|ing)?\ ?back|skipp(?:ed|ing)|continuing|optional(?!\[)|non-?fatal
      |harmless|using\ .{1,60}\ instead|will\ (?:be\ )?(?:use|disable)d?|defaulting)\b
    | \bNCCL\ INFO\b | \bnot\ a\ git\ repository | \bpip's\ dependency\ resolver | \bfactory\ for\ plugin   # TensorFlow
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CODE = re.compile(
    r"""
    \s{0,40}(?:
        \#(?!\ ComfyUI) | \+{1,4}\ (?!exit\ )                                    # a comment; a shell's trace
      | (?:raise|assert|except|def|class|return|import|echo|trap|export)\b(?!:|\ (?:failed|error|code|status))
      | (?:el)?if\ .{0,200}(?::|then)$
      | [\w.]{1,80}(?<!Error)\((?!\):)(?:.{0,1000}[),])?$                        # a call, and not an error's `repr`
      | [\w.\[\]]{1,80}\ ?\+?=\ ?[\w.]{0,80}["'(\[{](?!.{0,1000}level=)          # an assignment, and not logfmt
      | [\w\ ]{1,40}\.{5,80}\ (?!failed|FAILED)                                  # a row of a table
    )
    """,
    re.VERBOSE,
)


def sign_in(line: Line, least: Weight = Weight.TROUBLE) -> Sign | None:
    """Return a line's sign, of those that weigh `least` or more. Code gives none, and a mere warning little."""
    text = line.text if len(line.text) <= _START + _END else f"{line.text[:_START]} {line.text[-_END:]}"
    if _CODE.match(text):
        return None
    text = f"{text.strip()} {line.fields[: _START + _END]}".rstrip()
    sign = next((sign for sign in SIGNS if sign.weight >= least and sign.matches(text)), None)
    if sign is None or sign.weight is Weight.DEATH:
        return sign
    if _RETRY.search(text):
        return TROUBLE
    if _HARMLESS.search(text) or _LIBRARY_WARNING.search(text):
        return TROUBLE if sign.weight is Weight.GIVING_UP else None
    if sign.weight is not Weight.GIVING_UP and _MILD.match(text):
        return TROUBLE if sign.weight is Weight.ERROR else None
    return sign
