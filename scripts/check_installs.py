"""Installs the package three ways, each in a clean environment, and runs an example in each.

    python scripts/check_installs.py [--wrapper COMMAND] [NAME...]

wheel  the newest Python and dependencies, with TensorFlow from %additional_python_modules
sdist  the oldest Python and the oldest dependencies that pyproject.toml admits
git    this repository's last commit, through scripts/setup-hosted.sh
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat

from glue_ray_magics.cluster.environment.requirements import NUMPY_FOR_TENSORFLOW

ROOT = Path(__file__).resolve().parents[1]
UV = str(Path(sys.executable).with_name("uv"))
OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.14"
FOR_THE_EXAMPLE = ("nbconvert", "matplotlib")


def run(*command: object, **variables: object) -> None:
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([str(word) for word in command], env=environment, check=True)


def find_python(version: str) -> str:
    """uv looks on PATH and downloads what is missing, but does not see pyenv's other versions."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    return str(next(pyenv.glob(f"versions/{version}.*/bin/python"), version))


def install(folder: Path, python: str, *requirements: object) -> None:
    run(UV, "venv", "--quiet", "--python", find_python(python), folder / "env")
    run(UV, "pip", "install", "--quiet", "--python", folder / "env", *requirements)


def build(folder: Path, kind: str) -> Path:
    run(UV, "build", "--quiet", f"--{kind}", "--out-dir", folder / "dist", ROOT)
    return next((folder / "dist").glob("glue_ray_magics-*"))


def from_wheel(folder: Path) -> str:
    install(folder, NEWEST_PYTHON, build(folder, "wheel"), *FOR_THE_EXAMPLE)
    # The notebook may run with no network, so the session installs from uv's cache.
    fill_cache = ("--target", folder / "unused", "tensorflow", "tf-keras", NUMPY_FOR_TENSORFLOW)
    run(UV, "pip", "install", "--quiet", "--python", folder / "env", *fill_cache)
    return "%additional_python_modules tensorflow"


def from_sdist(folder: Path) -> str:
    project = (ROOT / "pyproject.toml").read_text().partition("[dependency-groups]")[0]
    bounds = re.findall(r'"([\w-]+)(?:\[[\w,]+\])?>=([\d.]+)', project.partition("[project]")[2])
    oldest = folder / "oldest.txt"
    oldest.write_text("".join(f"{name}=={version}\n" for name, version in bounds))
    package = f"glue-ray-magics[tensorflow] @ {build(folder, 'sdist').as_uri()}"
    install(folder, OLDEST_PYTHON, package, *FOR_THE_EXAMPLE, "--constraint", oldest)
    return ""


def from_git(folder: Path) -> str:
    # Older pips take no URL without a host.
    url = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    package = f"glue-ray-magics[tensorflow] @ {url}"
    run(
        *("bash", ROOT / "scripts/setup-hosted.sh"),
        ENVIRONMENT=folder / "env",
        PACKAGE=package,
        PYTHON=sys.executable,
        JUPYTER_DATA_DIR=folder / "jupyter",
    )
    run(UV, "pip", "install", "--quiet", "--python", folder / "env", *FOR_THE_EXAMPLE)
    return ""


def run_example(folder: Path, settings: str, wrapper: str) -> None:
    notebook = nbformat.read(ROOT / "example_notebooks/distributed.ipynb", as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(settings))
    nbformat.write(notebook, folder / "example.ipynb")
    run(
        *shlex.split(wrapper),
        *(folder / "env/bin/jupyter-nbconvert", "--to", "notebook", "--execute", "--inplace"),
        folder / "example.ipynb",
        PATH=f"{folder / 'env/bin'}{os.pathsep}{os.environ['PATH']}",
        JUPYTER_DATA_DIR=folder / "jupyter",
        GLUE_RAY_CACHE_DIR=folder / "cache",
        UV_OFFLINE=1,
    )
    executed = (folder / "example.ipynb").read_text()
    assert "image/png" in executed, "the example drew no plot"
    print(re.findall(r"on this machine: [^\"]*", executed)[0])


INSTALLS = {"wheel": from_wheel, "sdist": from_sdist, "git": from_git}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--wrapper", default="", help="runs each notebook, such as with no network")
    options = parser.parse_args()
    for name in options.names or INSTALLS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"From the {name}:", flush=True)
            run_example(Path(folder), INSTALLS[name](Path(folder)), options.wrapper)


if __name__ == "__main__":
    main()
