"""Tell a person's words from a program's."""

import re
from collections.abc import Sequence

from torchtriage.model.log import Line

EDGE = 8  # lines at either end of a file: where a report's author speaks, and where a fatal error would stand
_LONGEST = 2000  # characters of a paragraph that was not wrapped
_FEWEST_COMMON_WORDS = 3  # status messages leave out most such words
# A level, a time or a path at the start, or "name: value".
_FROM_A_PROGRAM = re.compile(r"\s|\W{0,3}(?:\d\d[\d/:-]{3}|(?:INFO|DEBUG|WARN(?:ING)?)\b)|[\[{(/+:]|\S{1,200}: ")
_MARKUP = re.compile(r"(?i)```|<details>|!\[|\W{2,5}(?:describe the|steps to reproduce|expected (?:behaviou?r|result))")
_SPOKEN = re.compile(
    r"""
      (?<![\w/.=-])(?<![:=]\ )(?:
        (?-i:I)(?:'m|'ve|'d)?\ [a-z]{2,20}\b(?!/) | (?:my|anyone|any\ ideas?|thanks|hi|help\ me)[\ ,!]     # a speaker
      | (?:hang(?:s|ing)?|hung|stuck|freezes|froze|stalls|crash(?:es|ing)|fails|breaks|broken|dies|stops   # a complaint
        |bug|problem|wrong|weird|strange|garbage|never|nothing|forever|too\ slow|slower|leaks|explodes|diverges|nan
        |(?:does|do|is|wo|did)n't|not\ (?:learn|work|converg|decreas|improv|start|respond)\w{0,3})(?![\w/=:-]|\.\w)
      )
    | \w\ errors?\ (?:while|when|during|after)\ [^:]{0,200}$
    | \w{2}\ \w{1,20}\ ?\?(?:\s|$) | [我？] | 请问 | 卡[住在死] | 问题 | 不(?:收敛|下降)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_ROUTINE = re.compile(
    r"""
      ^\W{0,3}(?:INFO|DEBUG|WARNING)\b | \ (?:INFO|DEBUG|WARNING)\b | \[(?:INFO|DEBUG|WARNING)     # a logger's level
    | ^\S{1,300}\.py:\d{1,6}:\ .   # a warning
    | ^Some\ weights\ of\ | ^-\ This\ IS\ (?:NOT\ )?expected   # transformers logs whole paragraphs without a level
    | \d%\| | \bit/s | ^[^=.]{0,60}(?<![\w/])\d{1,7}\ ?/\ ?\d{1,7}\W{0,3}(?:$|\w{1,20}[:=\ ]{1,3}\d)   # progress
    | ^\W{0,3}(?:\w{1,20}\W{1,3})?(?:Namespace|\w{0,30}(?:Config|Arguments))[(\ ]{1,2}\w{1,40}=   # settings
    """,
    re.VERBOSE,
)
# "Resuming from the last epoch", unless it goes on to say what came of that, or ends as a sentence does.
_STATUS = re.compile(
    r"""
    [\s=>*-]{0,8}(?:\[\w{1,20}\]\ )?(?:[a-z]{2,20}ing|load(?:s|ed)?|saved?|resumed?|start(?:ed)?|let's\ use)\ (?!=)
    (?!.{0,400}(?:\b(?:gives?|raises?|throws?|causes?|results|leads)\b|error|\w[.:]$))
    """,
    re.VERBOSE | re.IGNORECASE,
)
_COMMON_WORD = re.compile(r"(?i)\b(?:the|an?|is|are|was|it|but|and|when|after|then|with|this|that|to|at|my|I)\b")


def is_spoken(line: Line) -> bool:
    """Return whether this is an issue's markup, or someone speaks of themselves, asks or complains here."""
    text = line.text[:_LONGEST]
    return bool(_MARKUP.match(text) or (not _FROM_A_PROGRAM.match(text) and _SPOKEN.search(text)))


def is_sentence(line: Line) -> bool:
    common_words = len(_COMMON_WORD.findall(line.text[:_LONGEST]))
    return common_words >= _FEWEST_COMMON_WORDS and not (_FROM_A_PROGRAM.match(line.text) or is_output(line))


def introduces(line: Line) -> bool:
    """Return whether a text's first line reads as a person's lead-in. Programs print such sentences too."""
    is_whole = re.fullmatch(r"(?:\S{1,80} ){2,}\S{0,80}[^.][.:]", line.text[:_LONGEST].strip())
    return is_sentence(line) or (bool(is_whole) and not (_FROM_A_PROGRAM.match(line.text) or is_output(line)))


def is_output(line: Line) -> bool:
    """Return whether a line has the form of a program's routine output."""
    return line.stamped or line.rank is not None or bool(_ROUTINE.search(line.opening))


def written_by_a_person(lines: Sequence[Line], is_job_log: bool) -> list[Line]:
    """Return a report's prose, commands and code. A job's log has none, unless somebody speaks at either end."""
    if is_job_log and not any(is_spoken(line) and not is_output(line) for line in (*lines[:EDGE], *lines[-EDGE:])):
        return []
    return [line for above, line in zip((None, *lines), lines, strict=False) if not _is_printed(line, above)]


def _is_printed(line: Line, above: Line | None) -> bool:
    warned_of = above is not None and "Warning: " in above.opening and line.text.startswith("  ")  # its line of source
    return warned_of or is_output(line) or (bool(_STATUS.match(line.text)) and not is_spoken(line))
