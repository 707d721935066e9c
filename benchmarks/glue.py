"""How long a 50 ms cell takes on the stand-in for Glue: `python -m benchmarks.glue`."""

from __future__ import annotations

import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.compare import compare
from tests.backends.glue.standin import GlueEnvironment, running_glue
from tests.support.notebook import Notebook

CELL = "import time; time.sleep(0.05); print('done')"
SHAPES = {"s3": "results in S3", "inline": "results inline"}


def milliseconds(action) -> float:
    began = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - began)


def poll_each_second(client, session_id: str) -> None:
    """The pace of AWS's kernel, without its reading of the result."""
    statement = client.run_statement(SessionId=session_id, Code=CELL)["Id"]
    get = partial(client.get_statement, SessionId=session_id, Id=statement)
    while get()["Statement"]["State"] != "COMPLETED":
        time.sleep(1)


def measure(aws: GlueEnvironment, notebook: Notebook, shape: str) -> None:
    aws.glue.shape = shape
    notebook.run(f"%stop_session\n{CELL}")
    (session_id,) = aws.glue.running()
    actions = {
        "glue_ray kernel": partial(notebook.run, CELL),
        "the statement alone": partial(time.sleep, 0.05),
        "polling each second": partial(poll_each_second, aws.client("glue"), session_id),
    }
    contenders = {name: partial(milliseconds, action) for name, action in actions.items()}
    print(compare(f"A 50 ms cell on Glue's stand-in, {SHAPES[shape]}, ms", contenders, rounds=10))


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        running_glue(Path(folder)) as aws,
        Notebook(folder, aws) as notebook,
    ):
        for shape in SHAPES:
            measure(aws, notebook, shape)


if __name__ == "__main__":
    main()
