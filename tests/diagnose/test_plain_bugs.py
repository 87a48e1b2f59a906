"""Slips in a program's own code resemble failures of packages and jobs. They get no cause, and no command."""

import pytest

import torchtriage

SITE = "/opt/env/lib/python3.6/site-packages"
OWN = "train.py"
BUGS = [
    (OWN, "scaler = amp.GradScaler()", "NameError: name 'amp' is not defined"),
    (OWN, "if use_cuda:", "NameError: name 'use_cuda' is not defined"),
    (OWN, "blur(x, gaussian_kernel)", "NameError: name 'gaussian_kernel' is not defined"),
    (OWN, "start(deepspeed_config)", "NameError: name 'deepspeed_config' is not defined"),
    (OWN, "assert has_future_frames", "AssertionError"),
    (OWN, "raise ValueError(text)", "ValueError: You need to update the datasets in config.yaml"),
    (OWN, "raise Exception(text)", "Exception: this script requires wandb login"),
    (OWN, "raise Exception(text)", "Exception: Please install dependencies first"),
    (OWN, "step += 1", "UnboundLocalError: local variable 'step' referenced before assignment"),
    (OWN, "key = os.environ['MASTER_KEY']", "KeyError: 'MASTER_KEY'"),
    (OWN, "assert not os.path.exists(out), out", "AssertionError: runs/first/model.pt"),
    (OWN, "assert image.shape[0] == 3, path", "AssertionError: data/cats/7.jpg"),
    (f"{SITE}/dataclasses.py", "raise TypeError(text)", "TypeError: non-default argument 'b' follows default argument"),
    (f"{SITE}/sklearn/base.py", "raise TypeError(text)", "TypeError: Cannot clone object 'Net()'"),
    (f"{SITE}/click/core.py", "call(**options)", "TypeError: main() got an unexpected keyword argument 'lr'"),
    (f"{SITE}/optuna/study.py", "func(trial)", "TypeError: goal() takes 0 positional arguments but 1 was given"),
    (OWN, "rearrange(x, 'b c -> b')", "EinopsError: Error while processing pattern.\n Input tensor shape: "
        "torch.Size([3, 4]). Additional info: {}.\n Identifiers only on one side of expression"),
]  # fmt: skip


@pytest.mark.parametrize(("file", "code", "error"), BUGS)
def test_a_plain_bug_is_left_unrecognized(file, code, error):
    frames = f'  File "train.py", line 9, in <module>\n    main()\n  File "{file}", line 4, in main\n    {code}\n'
    answer = torchtriage.explain(f"Traceback (most recent call last):\n{frames}{error}\n").answer
    assert answer.cause == "unrecognized"
    assert not any(fix.command for fix in answer.fixes)


def test_a_folder_that_only_begins_like_a_library_is_no_clone():
    frame = '  File "/home/me/data/datasets/prepare.py", line 1, in <module>\n    import cv2\n'
    report = torchtriage.explain(f"{frame}ModuleNotFoundError: No module named 'cv2'\n")
    assert "upgrade" not in str(report)
