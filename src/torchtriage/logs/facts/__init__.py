"""GPU, driver, versions and batch size, from anywhere in a text."""

import re
from collections.abc import Container, Sequence
from typing import Any

from torchtriage.knowledge.fingerprints import release_of
from torchtriage.logs.facts.gpus import suspect_gpus
from torchtriage.logs.facts.mentions import EXTENSION_VERSION, TOOL
from torchtriage.logs.facts.text import Text
from torchtriage.logs.facts.versions import Stated, stated_facts
from torchtriage.logs.lines import clean_lines, whole_lines
from torchtriage.model.failure import Failure
from torchtriage.model.log import Facts, Line
from torchtriage.model.report import Evidence
from torchtriage.model.stack import Stack

TRIGGERS = (
    "pytorch version", "torch==", "torch version", "torch.__version__", "cuda used to build", "driver version",
    "cuda version", "umd version", "compilation tools", "nvidia ", "geforce", "tesla ", "+cu1", "+cpu", "torchvision",
)  # fmt: skip

_STACK_FIELDS = (
    "driver", "driver_cuda", "torch", "cuda", "torchvision", "torchaudio", "numpy", "python", "nvcc", "gcc", "os",
    "machine", "glibc", "vendor",
)  # fmt: skip
_ARCHITECTURE = r"(?:sm|compute)_\d{2,3}[af]?"
_ARCH_LIST = rf"(?:supports CUDA capabilities|get_arch_list\(\)\)?)((?:[\s\[',:=]{{1,6}}{_ARCHITECTURE}){{1,20}})"
_FROM_CONDA = r"^(?:\[conda\] )?pytorch {1,80}[\d.]{3,8} {1,80}(?:py\d|cpu_|gpu_|cuda\d)"
_NOT_A_LOOSE_CUDA = re.compile(r"cuda (?:used to build|runtime version)|cuda:\d{1,2}(?![\d.])", re.I)


def read_facts(text: str, name: str = "<text>") -> Facts:
    return facts_in(clean_lines(whole_lines(text.encode("utf-8", "replace")), name))


def facts_in(lines: Sequence[Line], errors: Sequence[Failure] = (), listings: Container[int] = ()) -> Facts:
    text = Text(line for index, line in enumerate(lines) if index not in listings)
    stated = stated_facts(text)
    values: dict[str, Any] = {field: stated[field][0].value for field in _STACK_FIELDS if field in stated}
    sources = {field: text.evidence(stated[field][0].position) for field in values}
    if traced := _traced_release(lines, errors, stated.get("torch", [])):
        values["torch"], sources["torch"] = traced
    values["conda"] = "pytorch " in text.text and bool(re.search(_FROM_CONDA, text.text, re.M))
    suspects = suspect_gpus(text)
    if suspects.gpus or suspects.choices:
        sources["gpus"] = text.evidence(suspects.position)
    if "sm_" in text.text and (archs := re.search(_ARCH_LIST, text.text)):
        values["torch_archs"] = tuple(re.findall(_ARCHITECTURE, archs[1]))
        sources["torch_archs"] = text.evidence(archs.start())
    loose = [
        mention
        for mention in stated.get("loose_cuda", ())
        if mention.value != values.get("driver_cuda") and not _NOT_A_LOOSE_CUDA.match(text.text, mention.position)
    ]
    if loose:
        sources["loose_cuda"] = text.evidence(loose[0].position)
    return Facts(
        stack=Stack(gpus=suspects.gpus, **values),
        sources=sources,
        gpu_choices=suspects.choices,
        loose_cuda=tuple(dict.fromkeys(mention.value for mention in loose)),
        packages=_extension_versions(text),
        batch_size=_number(stated, "batch_size"),
        gpu_count=_number(stated, "gpu_count"),
    )


def _traced_release(
    lines: Sequence[Line], errors: Sequence[Failure], stated: Sequence[Stated]
) -> tuple[str, Evidence] | None:
    """The release that a traceback's line numbers give away, unless the text agrees or a tool says otherwise."""
    for error in errors:
        for frame in error.frames:
            if release := release_of(frame):
                if stated and (stated[0].trust >= TOOL or f"{stated[0].value}.".startswith(f"{release}.")):
                    return None
                at = next(
                    (line for line in lines[error.start : error.at] if str(frame.line) in line.text), lines[error.at]
                )
                return release, Evidence(at.text.strip(), at.file, at.number)
    return None


def _extension_versions(text: Text) -> dict[str, str]:
    return {
        match[1].lower().replace("_", "-"): match[2]
        for match in reversed(list(re.finditer(EXTENSION_VERSION, text.text, re.I)))
        if not text.is_a_bound(*match.span())
    }


def _number(stated: dict[str, list[Stated]], field: str) -> int | None:
    return int(stated[field][0].value) if field in stated else None
