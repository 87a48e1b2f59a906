"""Find the lines that a terminal broke at its right edge.

No line of a wrapped paragraph is wider than the terminal, so only its widest can have been broken. But every paragraph
has a widest line: they are joined only where some break at that width also looks like one. Where that stays in doubt,
the lines are left apart, and wordings still match across them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from torchtriage.strings import without_digits

_NARROWEST, _USUAL_NARROWEST, _WIDEST = 20, 40, 500  # columns: a split pane, half a terminal, and a wide monitor
_LONGEST_PASTE = 60  # lines. Of more, a terminal would have broken several
_OPENING = 10  # characters in which the lines of a series agree, but for their digits
_PREFIX = 4  # characters of the shortest, such as srun's " 3: "
_NEW_LINE = re.compile(
    r"""
      \s*(?:Traceback\ \(|File\ "|(?:[a-z_]+\.)*[A-Z]\w+(?:Error|Exception):|[│╭╰\#{])
    | (?:[>$*-]|\ )\  | \d\.\ [a-z] | \w+\ =\  | https?://                                # a list, code, a link
    | \[(?:rank|default|pod/|[EWIF]\d{0,4}\ |\d+,\d+\]<|\d{4}-) | \(\w+\ pid= | [\w-]+-\d+\ +\|\      # a prefix
    | \d{4}-\d\d-\d\d | \d\d:\d\d:\d\d | [EWIF]\d{4}\ \d | ERROR | WARNING | INFO
    | (?:srun|slurmstepd|wandb|bash|make|clang|gcc|error|nccl\w+)(?:\[\d+\])?:\  | terminate\ called
    | \w+\ fatal | (?:failed\ to|unable\ to|can't|cannot|could\ not)\ [a-z]
    | (?i:step|epoch|iter)\W{1,3}\d | \d+%\|
    """,
    re.VERBOSE,
)
# These see the characters on both sides of a break.
_WITHIN_A_SENTENCE = re.compile(
    r"""
      [\w%]\n(?:[ a-z\d_.,:)'"(%]|[-/]\w) | :\n\  | [\w:]\ \n | \ ["'`(\[]\n | \w[(\[/]\n\S | \d\.\n\d
    | [A-Z_]\n[A-Z](?![a-z])
    | (?:[._][A-Za-z]+|(?:torch|\.[a-z]{2,8})\.|[a-z][A-Z][a-z]+|\ [a-z]{1,2})\n[A-Z]    # within a name
    """,
    re.VERBOSE,
)
_GOES_ON = re.compile(rf"""\n(?:[a-z\d_.,:;)\]'"]|\ \S) | {_WITHIN_A_SENTENCE.pattern}""", re.VERBOSE)
_WORD = r"(?:and|are|but|by|from|has|of|that|the|type|error|was|with|line)"  # few longer words start or end with these
_BETWEEN_WORDS = re.compile(rf"(?: {_WORD}|[a-z],|\S`)\n\w|\w\n{_WORD} ")
_ENDS_A_LEAD_IN = re.compile(
    r"(?: (?:with|in|is|at|get|got|see|only|this|gives|shows|says|prints|raises|throws)|[.:])$"
)
_ENDS_A_MESSAGE = re.compile(r"(?:or directory|[a-z]{3}[!:]|\ [a-z]{3,20}\.|\w\))\n[\w']|\n\.\.\.")
_SETTING = re.compile(r"(?:py)?torch\w*[ =:]|(?:python3?|cuda|cudnn|pip|conda|driver|gpu)[ =:\d]|[\w-]+(?:==|  )")
_RAISED = re.compile(r"(?:Error|Exception|Warning|what\(\)): ")
_WHOLE_FRAME = re.compile(r'File "[^"]+", line \d+(?:, in \S+)?$')


def joints(lines: Sequence[str], is_whole_text: bool = True) -> dict[int, str]:
    """Return the indexes of the lines that go on in the next, each with what the break took the place of."""
    widest, is_paste = max(map(len, lines), default=0), is_whole_text and len(lines) <= _LONGEST_PASTE
    full: defaultdict[int, list[int]] = defaultdict(list)
    short: defaultdict[int, list[int]] = defaultdict(list)  # by one column, where a copy dropped the last space
    wrapped = set()
    for is_text, group in groupby(range(len(lines)), key=lambda index: lines[index].strip()[:3] not in ("", "```")):
        paragraph = list(group)
        if not (is_text and _NARROWEST <= (width := max(len(lines[index]) for index in paragraph)) <= _WIDEST):
            continue
        texts = dict(_breaks(lines, paragraph, width))
        at_edge = {index: text for index, text in texts.items() if _reach(lines, index) >= width}
        if at_edge and len(at_edge) > sum(_is_wrapped_early(lines, index, width) for index in paragraph[:-1]):
            full[width] += at_edge
            short[width] += texts.keys() - at_edge
            if _look_wrapped(lines, at_edge, is_paste and width == widest >= _USUAL_NARROWEST):
                wrapped.add(width)
    found: dict[int, str] = {}
    for width in wrapped:
        by_words = all(_BETWEEN_WORDS.search(_around(lines, index)) for index in full[width])
        found |= dict.fromkeys(full[width], " " if by_words else "") | dict.fromkeys(short[width], " ")
    return found


def _breaks(lines: Sequence[str], paragraph: Sequence[int], width: int) -> Iterator[tuple[int, str]]:
    """Yield the lines that may have been broken at this width, each with its text so far."""
    text, openings = "", {_opening(lines[paragraph[0]])}
    for index in paragraph[:-1]:
        text, following, reach = text[-_WIDEST:] + lines[index], lines[index + 1], _reach(lines, index)
        if (
            (reach >= width or (reach == width - 1 and _GOES_ON.search(_around(lines, index))))
            and "%|" not in lines[index]  # a progress bar fits itself to the width
            and not (len(following) > _OPENING and _opening(following) in openings)
            and not _NEW_LINE.match(following)
            and not (reach >= width and _ends_a_quotation(text) and following[:1].isalpha())  # a space would follow
            and not _share_a_prefix(text, following)
            and not (_WHOLE_FRAME.search(text) and not re.fullmatch(r"[\w>]*|\d*,.*", following))  # its code
        ):
            yield index, text
        else:
            text = ""
            openings.add(_opening(following))


def _ends_a_quotation(text: str) -> bool:
    return text.endswith("'") and text.count("'") % 2 == 0


def _look_wrapped(lines: Sequence[str], breaks: dict[int, str], one_may_do: bool) -> bool:
    going_on = [index for index in breaks if _GOES_ON.search(_around(lines, index))]
    if len(breaks) == 1 and _is_whole(lines, *breaks):
        return False
    return (
        len({without_digits(lines[index]) for index in going_on}) > 1
        or any(_RAISED.search(breaks[index] + lines[index + 1][:_OPENING]) for index in going_on)
        or any(_closes(text, lines[index + 1]) for index, text in breaks.items())
        or (one_may_do and any(_is_within_a_sentence(lines, index) for index in breaks))
    )


def _is_whole(lines: Sequence[str], index: int) -> bool:
    """Return whether a line reads as one that was meant to end there: a message, or a person's lead-in to one."""
    line, following = lines[index], lines[index + 1]
    is_lead_in = index == 0 and not (_RAISED.search(line) or _NEW_LINE.match(line)) and _ENDS_A_LEAD_IN.search(line)
    return bool(is_lead_in or _ENDS_A_MESSAGE.search(f"{line[-_USUAL_NARROWEST:]}\n{following[:_OPENING]}"))


def _is_within_a_sentence(lines: Sequence[str], index: int) -> bool:
    return bool(_WITHIN_A_SENTENCE.search(_around(lines, index))) and not _SETTING.match(lines[index + 1])


def _share_a_prefix(line: str, following: str) -> bool:
    return re.sub(r"\d", "0", line[:_PREFIX]) == re.sub(r"\d", "0", following[:_PREFIX])


def _closes(text: str, following: str) -> bool:
    """Return whether the following line completes a frame's heading, or closes a bracket other than as code does."""
    unclosed = (text.count(a) > text.count(b) and following.count(b) > following.count(a) for a, b in ("()", "[]"))
    return text.lstrip().startswith('File "') or (not text.endswith(("(", "[", ",")) and any(unclosed))


def _reach(lines: Sequence[str], index: int) -> int:
    """Return a line's width; or, as some programs break after the last space that fits, that with the next word."""
    line = lines[index]
    return len(line) + (len(lines[index + 1].partition(" ")[0]) + 1 if line.endswith(" ") else 0)


def _is_wrapped_early(lines: Sequence[str], index: int, width: int) -> bool:
    """Return whether a sentence goes on with a word that did not fit. Such wrapping leaves each word whole."""
    line, word = lines[index], lines[index + 1].partition(" ")[0]
    return len(line) + 1 < width <= len(line) + len(word) and line[-1].isalpha() and word[:1].islower()


def _opening(line: str) -> str:
    return without_digits(line[: 3 * _OPENING])[:_OPENING]


def _around(lines: Sequence[str], index: int) -> str:
    return f"{lines[index][-_OPENING:]}\n{lines[index + 1][:_OPENING]}"
