"""`ok` is earned: by work, by no sign of failure after it, and by all of the input having been read."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchtriage

WORK = "".join(f"step {step} loss 0.5\n" for step in range(80))
_, *_PARTS = re.split(r"(?m)^=== (.*)\n", Path(__file__).with_name("endings.txt").read_text(encoding="utf-8"))
LINES = {
    name: [line.replace("\\n", "\n") + "\n" for line in body.splitlines()]
    for name, body in zip(_PARTS[::2], _PARTS[1::2], strict=True)
}


def verdict(subject):
    return torchtriage.explain(subject).verdict


@pytest.mark.parametrize("expected", ["failed", "unknown", "ok"])
@pytest.mark.parametrize("work", [WORK, "step 1 loss 2.3\n"], ids=["many steps", "one step"])
def test_endings(expected, work):
    assert {line: said for line in LINES[expected] if (said := verdict(work + line)) != expected} == {}


def test_alarms_that_work_follows():
    assert [line for line in LINES["at the start"] if verdict(line + WORK * 2) != "ok"] == []
    assert verdict("".join(LINES["at the start"]) + WORK + "Upload failed: 503\n" + WORK) == "ok"


def test_the_finding_quotes_the_sign():
    answer = torchtriage.explain(WORK + "Upload failed: 503\n[rank3]: free(): invalid pointer\nbye\n").answer
    assert (answer.cause, answer.ranks) == ("unrecognized", (3,))
    assert [(one.text, one.line) for one in answer.evidence] == [("free(): invalid pointer", 82)]


@pytest.mark.parametrize(
    "text",
    [
        "My training hangs after these lines:\n" + WORK,
        "Getting an error while training\n" + WORK,
        "训练卡住了\n" + WORK,
        "```\n" + WORK + "```\n",
        "The loss is 0.69 at epoch 3 and it stays there.",
        "epoch: 10\nlr: 0.001\nbatch: 32\n",
        "Downloading model.bin: 100%|██████| 440M/440M [00:09<00:00, 48.1MB/s]\n",
        "  0%|          | 0/100 [00:00<?, ?it/s]\n",
        "hello\n",
    ],
)
def test_text_that_earns_no_verdict(text):
    assert verdict(text) == "unknown"


def test_work_in_a_layout_of_its_own():
    assert verdict("".join(f"{row}\t{1 / (row + 3):.4f}\n" for row in range(9))) == "ok"
    assert verdict("".join(json.dumps({"event": "train", "step": step, "loss": 0.5}) + "\n" for step in (1, 2))) == "ok"


def test_a_long_log(tmp_path):
    setup, work = "building a layer\n" * 3000, WORK * 500
    assert verdict(setup + work + setup) == "ok"
    assert verdict(work + "Speicherzugriffsfehler (Speicherabzug geschrieben)\n" + setup) == "failed"
    assert verdict(work + "Evaluation failed: no labels\n") == "failed"


def test_standard_error_in_a_file_of_its_own(tmp_path):
    def with_files(out, err):
        (tmp_path / "job.out").write_text(out)
        (tmp_path / "job.err").write_text(err)
        return verdict(tmp_path)

    assert with_files(WORK, "") == "ok"
    assert with_files(WORK, "double free or corruption (out)\n") == "failed"
    assert with_files(WORK, "Upload failed: 503\n") == "unknown"
    assert with_files(WORK + "Training finished\n", "bash: module: command not found\n") == "ok"
    assert with_files("2025-01-02 10:00:05 step 1 loss 0.5\n", "2025-01-02 10:00:01 Upload failed: 503\n") == "ok"
    assert with_files("2025-01-02 10:00:05 step 1 loss 0.5\n", "2025-01-02 10:00:09 Upload failed: 503\n") == "failed"


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("export.csv", b"time,message\n1,RuntimeError: CUDA out of memory.\n", "failed"),
        ("page.html", b"<pre>\nRuntimeError: CUDA out of memory.\n</pre>", "unknown"),
        ("events.json", b'{"events": [{"status": "failed"}]}', "unknown"),
        (".hidden/rank1.log", b"Segmentation fault\n", "unknown"),
        ("job.zip", b"PK\x03\x04" + bytes(range(256)), "unknown"),
        ("rank1.log", bytes(range(256)), "unknown"),
        ("core.77", b"\x7fELF" + bytes(range(256)), "unknown"),
        ("metrics.csv", b"epoch,error\n1,0.5\n", "ok"),
        ("config.json", b'{"on_error": "raise"}', "ok"),
        ("best.pth.tar", b"PK\x03\x04", "ok"),
        ("sample.wav", bytes(range(256)), "ok"),
        ("train.py", b'raise RuntimeError("CUDA out of memory")', "ok"),
    ],
)
def test_the_other_files_of_a_folder(tmp_path, name, data, expected):
    (tmp_path / "train.log").write_text(WORK)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(data)
    report = torchtriage.explain(tmp_path)
    assert report.verdict == expected
    assert (os.path.basename(name) in " ".join(report.notes)) == (expected == "unknown")


def test_links_that_are_not_followed(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (logs / "train.log").write_text(WORK)
    (logs / "latest").symlink_to(logs)
    assert verdict(logs) == "ok"
    (logs / "node2").symlink_to(tmp_path)
    assert verdict(logs) == "unknown"


@pytest.mark.parametrize("traceback", [["The Kernel crashed while executing code."], ["Something gave way."]])
def test_a_notebooks_error_output(tmp_path, traceback):
    outputs = [{"output_type": "stream", "text": WORK}, {"output_type": "error", "ename": "", "traceback": traceback}]
    (tmp_path / "n.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "outputs": outputs}]}))
    assert verdict(tmp_path / "n.ipynb") == "failed"


PROGRAM = """
import multiprocessing, sys, traceback

def steps(count, **options):
    for step in range(count):
        print(f"2025-01-02 10:{step // 60 % 60:02}:{step % 60:02} INFO step {step} loss 0.5", **options)

def fail():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

def child():
    steps(80)
    fail()

def caught(then):
    try:
        fail()
    except RuntimeError:
        traceback.print_exc()
        then()

"""
CRASHES = {
    "all steps buffered": "steps(80); fail()",
    "the last steps buffered": "steps(1000); fail()",
    "after the end of training": "steps(80); print('Training finished'); fail()",
    "in a child": "multiprocessing.get_context('fork').Process(target=child).start()",
    "printed before an exit": "[print('step', n, 'loss 0.5') for n in range(80)]; caught(sys.exit)",
}
RECOVERIES = {
    "in a function": "steps(9, flush=True); caught(lambda: steps(80))",
    "at the top level": "steps(9, flush=True)\ntry: fail()\nexcept RuntimeError: traceback.print_exc()\nsteps(80)",
}


def output_of(tmp_path, body, *arguments):
    (tmp_path / "train.py").write_text(PROGRAM + body)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with (tmp_path / "train.log").open("w") as log:
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, stdout=log, stderr=log, env=environment)
    return (tmp_path / "train.log").read_text()


@pytest.mark.parametrize("arguments", [("-m", "train"), ("-c", "import train"), ("train.py",)], ids=" ".join)
def test_real_processes(tmp_path, arguments):
    for name, body in CRASHES.items():
        answer = torchtriage.explain(output_of(tmp_path, body, *arguments)).answer
        assert answer and answer.cause == "gpu-out-of-memory", name
    for name, body in RECOVERIES.items():
        assert verdict(output_of(tmp_path, body, *arguments)) == "ok", name


UNCAUGHT = [
    "Traceback (most recent call last):",
    '  File "<frozen runpy>", line 198, in _run_module_as_main',
    '  File "train.py", line 9, in <module>',
    "KeyError: 'label'",
]


def stamped(lines, seconds):
    return [f"2025-01-02T10:{at // 60:02}:{at % 60:02}Z {line}\n" for line, at in zip(lines, seconds, strict=False)]


def test_standard_error_joined_before_standard_output():
    assert verdict("\n".join(UNCAUGHT) + "\n" + WORK * 200 + "Training finished\n") == "failed"


def test_runs_appended_to_one_file():
    first = "\n".join(UNCAUGHT) + "\n"
    launcher = first.replace("KeyError: 'label'", "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:")
    second = first.replace("KeyError", "IndexError")
    assert torchtriage.explain(first + launcher + WORK + second).answer.message.startswith("IndexError")
    assert torchtriage.explain(first + WORK + second).answer.message.startswith("KeyError")  # two ranks of one run


def test_a_collectors_timestamps_tell_a_flush_from_a_new_run():
    crash = stamped(UNCAUGHT, [5] * 4)
    assert verdict("".join(crash + stamped(WORK.splitlines(), [7] * 80))) == "failed"
    assert verdict("".join(crash + stamped(WORK.splitlines(), range(7, 87)))) == "ok"


@pytest.mark.parametrize("steps", [80, 20_000])
@pytest.mark.parametrize(
    "layout",
    [
        lambda at, text: f"2025-01-02T{at // 3600:02}:{at // 60 % 60:02}:{at % 60:02}.5Z {text}",
        lambda at, text: f"[{at // 3600:02}:{at // 60 % 60:02}:{at % 60:02}] {text}",
        lambda at, text: f"{1735812000000 + at * 1000},{text}",
        lambda at, text: json.dumps({"message": text, "timestamp": 1735812000 + at}),
    ],
    ids=["ISO", "clock", "CSV", "JSON"],
)
def test_an_export_with_the_newest_line_first(layout, steps):
    def newest_first(texts):
        return "\n".join(reversed([layout(at, text) for at, text in enumerate(texts)]))

    work, error = [f"step {step} loss 0.5" for step in range(steps)], "RuntimeError: CUDA out of memory."
    answer = torchtriage.explain(newest_first([*work, error, "cleaning up"])).answer
    assert (answer.cause, answer.evidence[0].line) == ("gpu-out-of-memory", 2)
    assert verdict(newest_first(["starting", error, *work])) == "ok"


def test_a_warning_that_much_output_follows_is_no_failure():
    warning = "image.py:13: UserWarning: Failed to load image Python extension: 'libc10_cuda.so: cannot open shared "
    noise = "[W kineto_shim.cpp:365] Profiler is not initialized: skipping step() invocation\n" * 130
    report = torchtriage.explain(f"/env/site-packages/torchvision/io/{warning}object file'\n{noise}")
    assert (report.verdict, [finding.role for finding in report.findings]) == ("unknown", ["warning"])


@pytest.mark.parametrize(("count", "expected"), [(2, "unknown"), (0, "ok")])
def test_words_between_a_bar_and_its_closing(count, expected):
    bar = "Predicting: 100%|██████████| 2/2 [01:10<00:00,  0.03it/s]"
    assert verdict(f"{WORK}{bar}\r{bar}Number of failed examples: {count}\n\r{bar}\n") == expected


@pytest.mark.parametrize(
    "line",
    ["Inference done 11/4952. ETA=0:06:34", "+ python eval.py --epochs 3 --lr 0.001", "wandb: val/loss 0.62"],
)
def test_lines_that_do_not_undo_a_failure(line):
    assert verdict(f"{WORK}Upload failed: 503\n{line}\n") == "failed"
