"""`glue-ray install-kernel`: registers this environment's kernel for a Jupyter in another."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import shutil
import sys
import tempfile
from pathlib import Path

from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.session.backend import Finding

NAME = "glue_ray"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--user", action="store_true", help="for this user (the default)")
    where.add_argument("--prefix", help="into the environment at this path")
    where.add_argument(
        "--sys-prefix", dest="prefix", action="store_const", const=sys.prefix, help="into this one"
    )
    parser.add_argument("--name", default=NAME, help="the name that notebooks ask for")
    parser.add_argument("--display-name", help="the name that Jupyter shows")


def run(options: argparse.Namespace) -> int:
    from jupyter_client.kernelspec import KernelSpecManager

    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(_shipped(), Path(scratch, NAME), copy_function=shutil.copyfile)
        spec = json.loads((folder / "kernel.json").read_text())
        # "python" would mean the other Jupyter's.
        spec["argv"][0] = sys.executable
        spec["display_name"] = options.display_name or spec["display_name"]
        (folder / "kernel.json").write_text(json.dumps(spec, indent=2))
        try:
            installed = KernelSpecManager().install_kernel_spec(
                str(folder), options.name, user=not options.prefix, prefix=options.prefix
            )
        except (OSError, ValueError) as error:
            raise GlueRayError(f"The kernel was not installed: {error}") from error
    print(f"Installed the {options.name} kernel in {installed}")
    return 0


def diagnose() -> Finding:
    from jupyter_client.kernelspec import KernelSpecManager

    folder = KernelSpecManager().find_kernel_specs().get(NAME)
    missing = "Jupyter does not list it. Run `glue-ray install-kernel`."
    return Finding(f"The {NAME} kernel", folder is not None, folder or missing)


def _shipped() -> Path:
    for file in importlib.metadata.files("glue-ray-magics") or ():
        if file.match(f"{NAME}/kernel.json") and Path(str(file.locate())).exists():
            return Path(str(file.locate())).parent
    raise GlueRayError("The kernel's files are missing. Install glue-ray-magics again.")
