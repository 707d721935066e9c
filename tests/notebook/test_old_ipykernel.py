"""The releases of ipykernel and IPython that Colab has."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.in_memory

OLD = Path(__file__).parents[2] / ".venvs" / "ipykernel6.17"
RELEASES = "import ipykernel, IPython; ipykernel.__version__, IPython.__version__"


@pytest.mark.full
@pytest.mark.skipif(not OLD.is_dir(), reason="needs .venvs/ipykernel6.17, from `make setup-full`")
def test_a_session_from_ipykernel_6_17(open_notebook, traces):
    path = os.pathsep.join(filter(None, [str(OLD), os.environ.get("PYTHONPATH")]))
    notebook = open_notebook(env={"PYTHONPATH": path}, kernel_name="python3")
    notebook.run("%load_ext glue_ray_magics\n%glue_ray")
    assert notebook.run(f"%%local\n{RELEASES}", timeout=60).value == "('6.17.1', '7.34.0')"
    assert notebook.run(RELEASES).value == "('6.17.1', '7.34.0')"
    assert notebook.evaluate("os.getpid()", "import os, time") != notebook.pid
    assert notebook.fail("1 / 0").ename == "ZeroDivisionError"
    assert notebook.run("made = [os.sep]\n%pull made\n%%local\nmade").value == "['/']"
    assert "READY" in notebook.run("%status").text
    completion = notebook.client.complete("os.getpi", reply=True, timeout=60)["content"]
    assert completion["matches"][0].endswith("getpid")

    cell = notebook.start("print('asleep', flush=True); time.sleep(600)")
    notebook.wait_for(lambda: cell.stdout)
    notebook.interrupt()
    assert notebook.finish(cell).ename == "KeyboardInterrupt"
    notebook.manager.shutdown_kernel()
    traces.assert_gone()
    assert [record["reason"] for record in traces.records()] == ["it was stopped"]


def test_an_older_one_is_refused_and_goes_on_working(open_notebook):
    notebook = open_notebook(kernel_name="python3")
    notebook.run("import ipykernel; ipykernel.__version__ = '5.5.6'")
    assert "needs ipykernel 6.17 or later" in notebook.fail("%load_ext glue_ray_magics").evalue
    assert notebook.run("1 + 1").value == "2"
