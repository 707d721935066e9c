"""Wrote the snapshots beside it, in format 1. Never run it over them: they stand for users' files.

pytest tests/train/on_ray/snapshots/record.py
"""

import shutil
from pathlib import Path

from tests.train.on_ray import disturbed
from tests.train.on_ray.comparing import START
from tests.train.on_ray.test_checkpoints import STOP, is_keras_2


def test_record(either_keras):
    shell = either_keras
    shell.run(START)
    disturbed.arm()
    assert shell.attempt(f"%%distributed --checkpoint run\n{disturbed.cell(trouble=STOP)}").error
    shutil.copytree("run", Path(__file__).with_name("keras2" if is_keras_2(shell) else "keras3"))
