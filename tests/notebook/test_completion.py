import pytest

pytestmark = pytest.mark.in_memory


def completed(notebook, code):
    """What the code's last line would become, by each match."""
    reply = notebook.client.complete(code, reply=True, timeout=60)["content"]
    if listed := reply["metadata"].get("_jupyter_types_experimental"):
        assert [each["text"] for each in listed] == reply["matches"]
    return [(code[: reply["cursor_start"]] + each).splitlines()[-1] for each in reply["matches"]]


def test_options_and_names_before_and_during_a_session(open_notebook, traces):
    notebook = open_notebook()
    assert completed(notebook, "%%distributed --w") == ["%%distributed --workers"]
    assert completed(notebook, "# fit\n%%distributed --gpus 1 --no-s") == [
        "%%distributed --gpus 1 --no-scope"
    ]
    assert "%%distributed --checkpoint" in completed(notebook, "%%distributed ")
    assert completed(notebook, "%%distributed\nn = world_") == ["n = world_size"]
    assert completed(notebook, "%%distributed\nshard.su") == ["shard.sum"]
    assert completed(notebook, "world_") == completed(notebook, "%pull mo") == []
    assert traces.records() == []

    notebook.run("import os\nmodel, moments, random_rows = os, os, os")
    notebook.run("%%local\nmorsel = 1")
    assert completed(notebook, "%pull mo") == ["%pull model", "%pull moments"]
    assert completed(notebook, "%pull model r") == ["%pull model random_rows"]
    assert completed(notebook, "%push mo") == ["%push morsel"]
    assert set(completed(notebook, "%%distributed\nif ran")) == {
        *("if rank", "if range", "if random_rows")
    }
    assert "os.rank" not in completed(notebook, "%%distributed\nos.r")
