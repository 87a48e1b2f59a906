"""A message that is passed on without its exception gets the answer that it would have had with it."""

import pytest

import torchtriage

LEAD_IN = "The demo fails on this machine."


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("No vocoder models found in vocoder/saved", "path-missing"),
        ("!!! Exception during processing !!! name 'flash_attn_func' is not defined", "package-missing"),
        ("FileNotFoundError(2, 'No such file or directory')", "path-missing"),
        ("[ERROR] To use this node, you need to install 'face_pack'", "package-missing"),
        ("argument of type 'bool' is not iterable", "package-version-mismatch"),
        ("'SwinTransformer' object has no attribute 'pos_drop'", "package-version-mismatch"),
        (
            "- **Exception Type:** FileNotFoundError\n- **Exception Message:** [WinError 2] Datei fehlt",
            "command-not-found",
        ),
    ],
)
def test_a_bare_message_is_read(message, cause):
    answer = torchtriage.explain(f"{LEAD_IN}\n{message}\n").answer
    assert answer.cause == cause


@pytest.mark.parametrize(
    "text",
    [
        "No checkpoint found in runs/first\nepoch 1 loss 0.52\nepoch 2 loss 0.41\n",
        f"{LEAD_IN}\nNo checkpoint found in runs/first, using random weights\n",
        f"{LEAD_IN}\nWARNING: please install apex first\n",
        f"{LEAD_IN}\nI think that my dataset is empty, or maybe the model was not found\n",
        f"{LEAD_IN}\nrm: cannot remove 'out/last.pt': No such file or directory\n",
        f"{LEAD_IN}\n2025-01-02 10:00:01.1: No module named 'plotter'\n2025-01-02 10:00:01.2: Epoch 0\n"
        "2025-01-02 10:00:01.3: Current learning rate: 0.01\n",
    ],
)
def test_what_a_program_goes_on_from_or_a_person_supposes_is_no_cause(text):
    answer = torchtriage.explain(text).answer
    assert answer is None or answer.cause == "unrecognized"


def test_a_quotation_is_not_joined_to_the_sentence_before_it():
    text = "Training goes well on the scans, but inference from the saved files gives\n"
    text += "'SwinTransformer' object has no attribute 'pos_drop'\n"
    assert "timm" in torchtriage.explain(text).answer.message
