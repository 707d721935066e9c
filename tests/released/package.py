"""The released version's package, from git's history."""

import io
import subprocess
import zipfile
from pathlib import Path

from tests.released.examples import COMMIT

ABSENT = f"this copy of the project has no git history that holds commit {COMMIT}"


def unpack_released(folder):
    """Returns a path for PYTHONPATH, or None for the reason in ABSENT."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", "--format=zip", COMMIT]
    try:
        archive = subprocess.run([*command, "glue_ray_magics"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return Path(folder).resolve()
