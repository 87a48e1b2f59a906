"""A log as one searchable text that remembers where each part came from."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

from torchtriage.knowledge.versions import AFTER_A_BOUND
from torchtriage.model.log import Line
from torchtriage.model.report import Evidence
from torchtriage.strings import without_digits

_CLAUSE_END = re.compile(
    r"[.!?;](?=\s|$|[A-Z])|[。！？；\n]|, and\b|\b(?:but|while|whereas|however|although|though|now)\b|但是?|可是|不过",
    re.I,
)
_WORKS = re.compile(
    r"\b(?:work(?:s|ed|ing)?|fine|ok(?:ay)?|well|succe\w+|normal(?:ly)?|smoothly|perfectly|used to|previously"
    r"|(?:no|without(?: any)?) (?:such )?(?:problem|error|issue|trouble|complaint)s?|monitor"
    r"|display)\b|正常|没有?问题|可以",
    re.I,
)
_FAILS = re.compile(
    r"(?:\bnot|n'?t|\bnever|\bstop\w*|\bno longer) (?:\w+ ){0,2}(?:work|run)|\b(?:fail|crash|break|broke|die[sd])"
    r"|(?<!no )(?<!any )(?<!such )(?<!without )\b(?:error|problem)|报错|不行|不可以|不能|失败",
    re.I,
)
# A version after or before these words is one that something asks for, not the one that is installed.
_BEFORE_A_BOUND = (
    r"(?:\b(?:in|since|until|before|after|as of|starting (?:with|from|in)|from|than|requires?|required|needs?|least"
    r"|supports?|requirements?|found for|upgrade to|downgrade to|update to|below|above"
    r"|(?:move|migrate|bump) (?:it |this )?to|wants"
    r"|tested (?:on|with)|written (?:for|on))"
    r"(?: the)?(?: version(?: of)?)?|[<>]=?|需要|要求)[ `'\"]{0,3}$"
)
_CLAUSE_REACH = 160
_QUOTED = 100
_MOST_ALIKE = 16  # lines that differ only in their digits: enough for a list of GPUs, not for every training step


class Text:
    def __init__(self, lines: Iterable[Line]) -> None:
        distinct: dict[str, Line] = {}
        alike: Counter[str] = Counter()
        for line in lines:
            if line.text not in distinct:
                shape = without_digits(line.text)
                alike[shape] += 1
                if alike[shape] <= _MOST_ALIKE:
                    distinct[line.text] = line
        self._lines = list(distinct.values())
        self._starts = [0, *accumulate(len(line.text) + 1 for line in self._lines)]
        self.text = "\n".join(distinct)
        self.lowered = self.text.lower()

    def evidence(self, position: int) -> Evidence:
        index = bisect_right(self._starts, position) - 1
        line = self._lines[index]
        start = max(0, position - self._starts[index] - _QUOTED // 2) if len(line.text) > 2 * _QUOTED else 0
        return Evidence(" ".join(line.text[start : start + 2 * _QUOTED].split()), line.file, line.number)

    def before(self, position: int, reach: int) -> str:
        """What precedes a position on its line."""
        return self.text[max(0, position - reach) : position].rpartition("\n")[2]

    def is_a_bound(self, start: int, end: int) -> bool:
        """Whether a mention is of a version that something asks for, as in "needs NumPy 1.21 or less"."""
        before, after = self.before(start, 40), self.text[end : end + 20]
        return bool(re.search(_BEFORE_A_BOUND, before, re.I) or re.match(AFTER_A_BOUND, after))

    def said_to_work(self, start: int, end: int) -> bool:
        """Whether a mention is of the setup that had no trouble, as in "it ran fine on a V100"."""
        before = _CLAUSE_END.split(self.before(start, _CLAUSE_REACH))[-1]
        after = _CLAUSE_END.split(self.text[end : end + _CLAUSE_REACH])[0]
        clause = f"{before} {after}"
        if _FAILS.search(clause):  # both outcomes in one sentence: the nearer words decide
            clause = f"{re.split(r'[,，]| and ', before)[-1]} {re.split(r'[,，]| and ', after)[0]}"
        return bool(_WORKS.search(clause)) and not _FAILS.search(clause)
