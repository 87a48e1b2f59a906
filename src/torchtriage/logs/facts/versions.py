"""Choose, for each fact, the best of what a text says about it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torchtriage.logs.facts.mentions import MENTIONS, PROSE, Mention
from torchtriage.logs.facts.text import Text

_MOST_MENTIONS = 50
_NEWEST_PRE_1 = 5  # 0.5.0a0 became 1.0


@dataclass(frozen=True)
class Stated:
    value: str
    trust: float
    position: int


def stated_facts(text: Text) -> dict[str, list[Stated]]:
    """Every field's values, best first."""
    found: dict[str, list[Stated]] = {}
    for mention in MENTIONS:
        known = found.get(mention.field)
        outranked = known and mention.field != "loose_cuda" and max(stated.trust for stated in known) > mention.trust
        if not outranked and any(literal in text.lowered for literal in mention.literal.split("|")):
            for stated in _occurrences(mention, text):
                found.setdefault(mention.field, []).append(stated)
    return {
        field: sorted(values, key=lambda stated: (-stated.trust, stated.position)) for field, values in found.items()
    }


def _occurrences(mention: Mention, text: Text) -> Iterator[Stated]:
    matches = re.finditer(mention.pattern, text.text, re.I | re.M | re.A)
    for _, match in zip(range(_MOST_MENTIONS), matches, strict=False):
        value = mention.value or _normalised(mention.field, match[1].lower())
        trust: float = mention.trust
        if value is None:
            continue
        if (
            mention.value is None
            and (trust <= PROSE or "+" in match[0])
            and not mention.field.endswith(("size", "count"))
        ):
            if text.is_a_bound(*match.span()):
                continue
            if text.said_to_work(match.start(), match.end()):
                trust = 0.5
        yield Stated(value, trust, match.start())


def _normalised(field: str, value: str) -> str | None:
    if field == "torch":
        return _torch_release(value)
    if field == "cuda" and (tag := re.fullmatch(r"(?:cu)?(\d{1,2})(\d)", value)):
        return f"{tag[1]}.{tag[2]}"
    if field == "driver_cuda" and value.isdigit():
        return f"{int(value) // 1000}.{int(value) % 1000 // 10}"
    if field == "python" and value.isdigit():
        return f"3.{value[1:]}"
    return value


def _torch_release(value: str) -> str | None:
    major, minor = map(int, re.findall(r"\d+", value)[:2])
    if (major, minor) in ((3, 1), (4, 0), (4, 1)) and value.count(".") == 1:
        return f"0.{major}.{minor}"  # how people shortened 0.3.1 and 0.4.x
    plausible = (major == 0 and 0 < minor <= _NEWEST_PRE_1) or (major == 1 and minor <= 14) or major in (2, 3)
    return value if plausible else None
