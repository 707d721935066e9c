"""Writes recorded/ with the released code: `python -m tests.released.record CHECKOUT [PART...]`.

The modules beside this one import the package by its released paths. Leave those as they are.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.released.examples import COMMIT, RECORDED
from tests.train.quiet_ray import quiet_ray_environment

PARTS = ("names", "values", "checkpoint", "session", "keras2", "keras3", "models")


def require_released(checkout):
    def git(*arguments):
        done = subprocess.run(["git", "-C", checkout, *arguments], capture_output=True, text=True)
        return done.stdout.strip()

    if git("rev-parse", "HEAD") != COMMIT or git("status", "--porcelain", "glue_ray_magics"):
        sys.exit(f"{checkout} is not a clean checkout of {COMMIT}. See tests/released/README.md.")


def record(checkout, part):
    sys.path.insert(0, str(checkout))
    with tempfile.TemporaryDirectory() as home:
        # Kernels and Ray's workers look in the current folder first, and then in PYTHONPATH.
        os.chdir(home)
        for name in list(os.environ):
            if name.startswith(("GLUE_RAY_", "RAY_", "AWS_", "XDG_")):
                del os.environ[name]
        os.environ.update(quiet_ray_environment(Path(home)), PYTHONPATH=str(checkout))
        os.environ["TF_USE_LEGACY_KERAS"] = "0" if part == "keras3" else "1"
        found = Path(importlib.import_module("glue_ray_magics").__file__)
        if found.parents[1] != checkout:
            sys.exit(f"Python imports {found}, which is not in {checkout}.")
        folder = RECORDED / part
        folder.mkdir(parents=True, exist_ok=True)
        module = "trainer" if part.startswith("keras") else part
        importlib.import_module(f"{__package__}.{module}").record(folder)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.released.record")
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    require_released(options.checkout)
    if len(options.parts) == 1:
        record(options.checkout, options.parts[0])
        return
    # A process for each, as TensorFlow chooses its Keras once.
    for part in options.parts or PARTS:
        subprocess.run([sys.executable, "-m", __package__, options.checkout, part], check=True)


main()
