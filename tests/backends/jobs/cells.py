"""Cells and commands that several of these tests run."""

import contextlib
import json
import subprocess
import sys

from tests.support.notebook import Notebook, kernel_environment
from tests.support.session_files import ON_EVERY_NODE


def on_each_node(notebook, expression):
    return notebook.evaluate(f"on_every_node(lambda: {expression})", ON_EVERY_NODE)


def session_id(notebook):
    return notebook.run("%session_id").stdout.strip()


def numbered_lines(text):
    return [int(line.split()[1]) for line in text.splitlines() if line.startswith("line ")]


def glue_ray(variables, *arguments):
    command = [sys.executable, "-m", "glue_ray_magics.cli", *arguments, "--json"]
    done = subprocess.run(command, env=kernel_environment(variables), capture_output=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def stopping_notebook(folder, variables, **options):
    """A notebook whose session is over by the time the next test begins."""
    with Notebook(folder, variables, **options) as notebook:
        try:
            yield notebook
        except BaseException:
            notebook.interrupt()
            raise
        finally:
            notebook.execute("%stop_session", 60)
