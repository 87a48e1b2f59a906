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
        "Preparing the data set.\nCheckpoint file not found, training from scratch.\n",
        "Starting the training run.\nCUDA is not available\nRunning on cpu\nDone\n",
        "Running the data check.\n0 invalid labels\n",
        "Loading the model now.\nPlease update your PyTorch to get faster attention\nSaved output.png\n",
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


@pytest.mark.parametrize(
    ("line", "cause", "word"),
    [
        ("Killed", "host-out-of-memory", "RAM"),
        ("OSError: [Errno 28] No space left on device", "disk-full", "quota"),
        ("With from_pretrained:\nKeyError: 'mistral'", "package-version-mismatch", "transformers"),
        ("KeyError: 'align'", "unrecognized", "KeyError"),
        ("With from_pretrained:\nKeyError: 'clip'", "unrecognized", "KeyError"),
        ("KeyError: 'head.fc.weight'", "checkpoint-model-mismatch", "head.fc.weight"),
        ("TypeError: __init__() got an unexpected keyword argument 'gpus'", "package-version-mismatch", "Trainer"),
        ("TypeError: __init__() got an unexpected keyword argument 'colour'", "unrecognized", "colour"),
        (
            "TypeError: MyTrainer._get_train_sampler() takes 1 positional argument but 2 were given",
            "package-version-mismatch",
            "transformers",
        ),
        ("TypeError: Descriptors cannot not be created directly.", "package-version-mismatch", "protobuf"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'ninja'", "command-not-found", "ninja"),
        ("DLL load failed while importing exllamav2_ext", "extension-abi-mismatch", "exllama"),
        ("AttributeError: module 'cv2.dnn' has no attribute 'DictValue'", "package-broken", "OpenCV"),
        ("cannot identify image file 'cats/7.jpg'", "data-unreadable", "cats/7.jpg"),
        ("Numba needs NumPy 1.21 or less", "package-version-mismatch", "numpy<1.22"),
    ],
)
def test_a_last_line_is_enough_where_its_words_tell(line, cause, word):
    answer = torchtriage.explain(f"{LEAD_IN}\n{line}\n").answer
    assert (answer.cause, word in answer.message) == (cause, True)


def test_a_bound_is_not_taken_for_the_installed_version():
    answer = torchtriage.explain("ImportError: Numba needs NumPy 1.21 or less\n").answer
    assert answer.message.endswith("requires numpy<1.22")


def test_a_message_is_not_joined_to_the_sentence_before_it():
    text = "Training goes well on the scans, but inference from the saved files gives\n"
    text += "'SwinTransformer' object has no attribute 'pos_drop'\n"
    assert "timm" in torchtriage.explain(text).answer.message


@pytest.mark.parametrize("line", ["val.error: 0.12", "best loss: inf", "Files already downloaded and verified."])
def test_a_healthy_log_stays_ok(line):
    steps = "Epoch 1/2 loss 0.9\nEpoch 2/2 loss 0.5\n"
    assert torchtriage.explain(f"{line}\n{steps}").verdict == torchtriage.explain(f"{steps}{line}\n").verdict == "ok"


def test_a_loggers_own_file_is_not_the_missing_one():
    line = "E0203 10:11:12.130405 1402 loader.py:55] Path not found: /runs/seven/config.gin"
    assert torchtriage.explain(f"{LEAD_IN}\n{line}\n").answer.message == "`/runs/seven/config.gin` does not exist"
