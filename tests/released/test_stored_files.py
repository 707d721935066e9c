"""What the released code left on a disk: checkpoints, records, and the paths in pickles."""

import fcntl
import json
import pickle
import subprocess
import sys

import pandas as pd
import pytest

from glue_ray_magics.cli import main
from glue_ray_magics.common.local_sessions import records_folder
from glue_ray_magics.legacy.checkpoint import Checkpoint
from glue_ray_magics.legacy.model_checkpoints import TensorflowCheckpoint
from tests.released.examples import RECORDED
from tests.released.transfers import our_modules_in

CHECKPOINT = RECORDED / "checkpoint"


@pytest.mark.parametrize(
    "opened",
    [
        lambda: Checkpoint.from_directory(CHECKPOINT / "folder"),
        lambda: Checkpoint.from_bytes((CHECKPOINT / "checkpoint.bytes").read_bytes()),
        lambda: pickle.loads((CHECKPOINT / "checkpoint.pickle").read_bytes()),
    ],
    ids=["folder", "bytes", "pickle"],
)
def test_a_checkpoint_opens(opened):
    checkpoint = opened()
    assert type(checkpoint) is TensorflowCheckpoint
    assert [each.tolist() for each in checkpoint.to_dict()["model"]] == [[[2], [3]], [1]]
    rows = pd.DataFrame({"a": [5.0], "b": [7.0], "y": [1]})
    assert checkpoint.get_preprocessor().transform_batch(rows)["concat_out"][0].tolist() == [5, 7]


@pytest.mark.parametrize(("name", "state"), [("running", "READY"), ("stopped", "STOPPED")])
def test_a_session_record_is_listed(name, state, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    record = json.loads((RECORDED / "session" / f"{name}.record.json").read_text())
    place = records_folder() / record["key"]
    place.mkdir()
    (place / "record.json").write_text(json.dumps({**record, "folder": str(tmp_path)}))
    with (tmp_path / "lock").open("w") as lock:
        if state == "READY":
            fcntl.flock(lock, fcntl.LOCK_EX)  # as its agent does
        assert main(["sessions", "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)
    expected = {key: record[key] for key in ("session_id", "created", "reason")}
    assert listed == {**listed, **expected, "state": state, "tags": {"team": "vision"}}


def stored_modules():
    files = [path for path in RECORDED.rglob("*") if path.suffix in (".chunk", ".pickle")]
    return sorted({name.decode() for path in files for name in our_modules_in(path.read_bytes())})


# A kept session's environment imports the last one in each new process.
@pytest.mark.parametrize("module", [*stored_modules(), "glue_ray_magics.cluster.process_setup"])
def test_a_stored_path_imports_before_anything_else_has(module):
    """In this process, an earlier import could have left the module under its stored path."""
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
