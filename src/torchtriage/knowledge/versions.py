"""Versions as logs and people give them, which `packaging` refuses or reads otherwise.

"1.7.1_2" is a version here, and "1.5" stands for any 1.5.x. Requirements and their specifiers are left to `packaging`.
"""

import re
from functools import lru_cache

from torchtriage.model.stack import Vendor

Numbers = tuple[int, ...]

AFTER_A_BOUND = r" (?:or|and) (?:less|lower|older|earlier|below|higher|later|newer|above|greater)\b"
"""What follows a version that something asks for, and never the installed one."""
_RELEASE = re.compile(r"v?([0-9]{1,9}(?:\.[0-9]{1,9})*)")
_FINAL = re.compile(r"v?[0-9.]+(?:post[0-9]+|_[0-9]+)?(?:\+(?:cu|cpu|rocm|xpu).*)?")
_CUDA_TAG = re.compile(r"cu([7-9]|[1-9][0-9])([0-9])(?![0-9])")


@lru_cache(maxsize=1024)
def numbers(version: str) -> Numbers:
    """The leading numbers: (2, 7, 0) for "2.7.0.dev20250301+cu128", and () where there are none."""
    match = _RELEASE.match(version)
    return tuple(map(int, match[1].split("."))) if match else ()


def minor_of(version: str) -> Numbers:
    """Major and minor: (9, 0) for "9.0.176" and for "9"."""
    return (*numbers(version), 0, 0)[:2]


def dotted(parts: Numbers) -> str:
    return ".".join(map(str, parts))


def is_final(version: str) -> bool:
    """False for nightly and source builds, and for release candidates."""
    return _FINAL.fullmatch(version) is not None


def is_older(version: str, floor: str) -> bool:
    """Whether everything that `version` may stand for is below `floor`: "450" is not older than "450.80"."""
    own = numbers(version)
    return own < numbers(floor)[: len(own)]


@lru_cache(maxsize=4096)
def within(version: str, span: str) -> bool:
    """Whether a version lies in a span such as "1.3.1-1.5", "11" or "2.9-". An end covers all that it begins."""
    low, dash, high = span.partition("-")
    own, top = (*numbers(version), 0, 0), numbers(high if dash else low)
    return numbers(low) <= own and own[: len(top)] <= top


def cuda_of_tag(version: str) -> str | None:
    """What a local tag says: "11.8" for "2.0.1+cu118", "cpu" for "2.0.1+cpu", and otherwise None."""
    tag = version.partition("+")[2]
    if match := _CUDA_TAG.match(tag):
        return f"{match[1]}.{match[2]}"
    return "cpu" if tag.startswith("cpu") else None


def tag_of_cuda(cuda: str) -> str:
    return cuda if cuda == "cpu" else "cu" + cuda.replace(".", "")


def vendor_of_version(torch: str) -> Vendor | None:
    """Whose build a version of torch is, where its tag says so: "2.3.0a0+40ec155e58.nv24.03" is NGC's."""
    tag = torch.partition("+")[2]
    if "rocm" in tag:
        return "rocm"
    if "xpu" in tag:
        return "intel"
    return "ngc" if re.search(r"(?:^|\.)nv[0-9]{2}", tag) else None
