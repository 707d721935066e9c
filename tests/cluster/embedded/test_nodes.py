"""The embedded cluster. These tests also exercise cluster/ray_private.py."""

import os
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.support.notebook import wait_until

LIVE_NODES = "sum(node['Alive'] for node in ray.nodes())"


@pytest.mark.soak
def test_a_session_with_room_to_grow(open_notebook, tmp_path):
    notebook = open_notebook(env={"FROM_THE_USER": "kept", "AWS_ACCESS_KEY_ID": "another identity"})
    notebook.run("%min_workers 1\n%number_of_workers 2\n%object_memory_worker 2\n%glue_version 4.0")
    notebook.run('%profile dev\n%region eu-west-1\n%%configure\n{"--stage": "trial"}')
    first = notebook.run(LIVE_NODES)
    assert first.value == "1"
    (line,) = first.displays
    assert "on this machine: 1 node (up to 2), Ray 2." in line["text/plain"]
    assert "no effect here: %glue_version" in first.stderr

    identity = "[os.environ.get(f'AWS_{name}') for name in ('PROFILE', 'ACCESS_KEY_ID')]"
    assert notebook.evaluate(identity, "import os") == ["dev", None]

    # A cell's own runtime env takes effect while the session holds nothing.
    notebook.run("%env RAY_ADDRESS=127.0.0.1:9")
    notebook.run("import os\nray.init(runtime_env={'env_vars': {'FROM_THE_CELL': 'yes'}})")
    notebook.run(
        "def surroundings():\n"
        "    names = 'FROM_THE_USER', 'stage', 'AWS_REGION', 'TF_USE_LEGACY_KERAS', 'HOME'\n"
        "    return [os.getcwd(), *map(os.environ.get, names)]\n"
        "@ray.remote(num_cpus=8)\nclass Hog:\n"
        "    def look(self):\n        return surroundings(), os.environ['FROM_THE_CELL']"
    )
    expected = [str(tmp_path), "kept", "trial", "eu-west-1", "1", str(Path.home())]
    assert notebook.evaluate("surroundings()") == expected
    hogs = "hogs = [Hog.remote(), Hog.remote()]"
    seen = notebook.evaluate("ray.get([hog.look.remote() for hog in hogs])", hogs)
    assert seen == [(expected, "yes")] * 2
    assert notebook.evaluate(LIVE_NODES) == 2
    stores = notebook.evaluate("sorted(n['Resources']['object_store_memory'] for n in ray.nodes())")
    assert stores[0] / stores[1] == pytest.approx(2 / 3, rel=0.01) or stores[0] == 80 * 2**20

    for request in (
        "ray.remote(lambda: 1).options(num_gpus=99).remote()",
        "ray.util.placement_group([{'CPU': 8}] * 99).ready()",
    ):
        refused = notebook.fail(f"ray.get({request})")
        assert refused.ename == "ResourceError"
        assert "99" in refused.evalue

    # A request that an earlier cell left fails only a cell that waits for it.
    notebook.run("import time; unplaceable = Hog.options(num_gpus=99).remote()")
    notebook.run("ray.get(ray.remote(lambda: time.sleep(5)).options(num_cpus=0).remote())")
    assert notebook.fail("ray.get(unplaceable.look.remote())").ename == "ResourceError"

    card = wait_until(lambda: "Dashboard" in (text := notebook.run("%status").text) and text, 90)
    url = card.split("Dashboard")[1].split()[0]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(url, timeout=60).status == 200
    with pytest.raises(urllib.error.HTTPError, match="401"):
        direct.open(f"{url}/api/jobs/", timeout=60)


@pytest.mark.no_ray
def test_a_floor_that_the_machine_cannot_hold_is_an_error(open_notebook):
    result = open_notebook().fail("%min_workers 5000\n%number_of_workers 5000\nprint(1)")
    assert result.ename == "SessionStartError"
    assert "%min_workers 5000 cannot be met" in result.evalue


@pytest.mark.soak
def test_a_node_that_dies_is_replaced_but_a_dead_head_ends_the_session(open_notebook, traces):
    notebook = open_notebook()
    notebook.run("%number_of_workers 2\nimport os")
    head, second = traces.find("raylet/raylet")[:2]
    second.kill()
    wait_until(lambda: notebook.evaluate("len(ray.nodes())") == 3, 90, "a new node")
    head.kill()
    assert notebook.fail("import time; time.sleep(60)").ename == "SessionLostError"


@pytest.mark.soak
def test_ray_train_gets_the_gpus_of_idle_workers(open_notebook, tmp_path):
    """The machine's two GPUs are made up, so they are logical ones."""
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 0 1\n")
    tool.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    notebook = open_notebook(env={"PATH": path, "HOME": str(tmp_path)})
    assert notebook.evaluate("os.environ['TF_FORCE_GPU_ALLOW_GROWTH']", "import os") == "true"
    assert notebook.run("%%distributed\nworld_size").value == "2"
    trained = notebook.run(
        "from ray.train import ScalingConfig\n"
        "from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer\n"
        "scaling = ScalingConfig(num_workers=2, use_gpu=True)\n"
        "DataParallelTrainer(lambda: None, scaling_config=scaling).fit().error is None"
    )
    assert trained.value == "True"
    assert "the idle %%distributed workers were stopped" in trained.stderr
    assert notebook.run("%%distributed\nworld_size").value == "2"
