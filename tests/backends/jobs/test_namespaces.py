"""Training on two nodes that share no disk, from a notebook that reaches only the dashboard."""

import contextlib
import subprocess
import sys

import nbformat
import pytest

from tests.backends.jobs import namespaces
from tests.backends.jobs.cluster import ROOT, Cluster
from tests.cluster.environment.index import build_wheel
from tests.support.notebook import cell_text, kernel_environment, write_notebook
from tests.support.session_files import ON_EVERY_NODE

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not namespaces.available(), reason="needs root, iproute2 and namespaces"),
]

# Training on the head would prove nothing about the other node's checkpoints.
FILL_THE_HEAD = """
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
ballast = ray.remote(num_cpus=8, scheduling_strategy=here)(type("Ballast", (), {})).remote()
ray.get(ballast.__ray_ready__.remote())
"""

TODAYS_TRAINER = """
from ray.train import RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

one, unshared = ScalingConfig(num_workers=1), RunConfig(storage_path="/tmp/unshared")
DataParallelTrainer(lambda: print("working"), scaling_config=one, run_config=unshared).fit();
"""

SEND_A_FOLDER_AND_INSTALL_FROM_IT = [
    "%working_dir project",
    "%pip install --no-index -f wheels seasoning",
    ON_EVERY_NODE + "on_every_node(lambda: (__import__('seasoning').VERSION, open('rows').read()))",
]


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """Runs cells on the notebook's machine, and returns what each one showed."""
    folder = tmp_path_factory.mktemp("machines")
    build_wheel(folder / "project/wheels", "seasoning", "1.0")
    (folder / "project/rows").write_text("a,b")
    for name, text in (("data/notes", "kept"), ("lib/tool.py", "KIND = 'saw'")):
        (folder / "project" / name).parent.mkdir()
        (folder / "project" / name).write_text(text)
    cluster = Cluster(folder)
    with (
        namespaces.three_machines(cluster.port) as (notebook, head, node),
        contextlib.closing(cluster),
    ):
        cluster.add_node(launcher=head.on_own_disk, address=namespaces.HEAD)
        cluster.add_node(launcher=node.on_own_disk, address=namespaces.NODE)
        gcs = f"({namespaces.HEAD!r}, {cluster.gcs_address.rpartition(':')[2]})"
        probe = [sys.executable, "-c", f"import socket; socket.create_connection({gcs}, 5)"]
        assert subprocess.run([*node.on_network, *probe]).returncode == 0
        assert subprocess.run([*notebook.on_network, *probe], capture_output=True).returncode
        url = f"http://{namespaces.HEAD}:{cluster.port}"
        variables = {**cluster.variables, "GLUE_RAY_CLUSTER": url, "NO_PROXY": "*", "no_proxy": "*"}

        def execute(cells):
            path = write_notebook(folder / "cells.ipynb", cells)
            command = [sys.executable, "-m", "nbconvert", "--execute", "--inplace", path]
            done = subprocess.run(
                [*notebook.on_network, *command],
                env=kernel_environment(variables),
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr
            return [cell_text(cell) for cell in nbformat.read(path, as_version=4).cells]

        yield execute


def code_of(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@pytest.mark.soak
def test_the_aws_sample_runs_and_its_checkpoint_reaches_the_head(execute, shared):
    *settings, training, stop = code_of(shared / "acceptance/glue_tensorflow_ray.ipynb")
    check = """
import os
print(sorted(result.checkpoint.to_dict()), os.listdir(result.checkpoint.path))
print("trained on", result.metrics["node_ip"])
"""
    shown = execute([*settings, FILL_THE_HEAD, training, check, stop])
    assert "'training_iteration': 4" in shown[-3]
    assert "do not share" not in shown[-3]
    assert "model" in shown[-2]
    assert f"trained on {namespaces.NODE}" in shown[-2]


def test_the_distributed_example_runs_and_its_model_comes_back(execute):
    *example, stop = code_of(ROOT / "example_notebooks/distributed.ipynb")
    shown = execute(
        [
            *example,
            "%%distributed\nprint('trains on', ray.util.get_node_ip_address())",
            "expected = model.predict(x[:50], verbose=0)",
            "%pull model x expected",
            "%%local\nprint(abs(model.predict(x[:50], verbose=0) - expected).max() < 1e-5)",
            TODAYS_TRAINER,
            *SEND_A_FOLDER_AND_INSTALL_FROM_IT,
            stop,
        ]
    )
    addresses, _, _, same_predictions, trained, _, _, installed = shown[len(example) : -1]
    assert f"trains on {namespaces.HEAD}" in addresses
    assert f"trains on {namespaces.NODE}" in addresses
    assert "True" in same_predictions.split()
    assert "/tmp/unshared, which the cluster's other nodes do not share" in trained
    assert installed.strip() == "[('1.0', 'a,b'), ('1.0', 'a,b')]"


@pytest.mark.soak
def test_a_folder_inside_the_working_one_is_found_on_both_nodes(execute):
    look = "(os.getenv('STAGE'), __import__('tool').KIND, open('notes').read())"
    *_, in_tasks, on_workers, elsewhere, _ = execute(
        [
            "%min_workers 2\n%working_dir project",
            "import os, sys\nsys.path.append(os.path.abspath('lib'))",
            "%cd -q data\n%env STAGE=trial",
            ON_EVERY_NODE + f"on_every_node(lambda: {look})",
            f"%%distributed\nassert {look} == ('trial', 'saw', 'kept')\nworld_size",
            "os.mkdir('new')\nos.chdir('new')\nprint(len(on_every_node(lambda: 0)))\n!sleep 2",
            "%stop_session",
        ]
    )
    assert in_tasks.strip() == str([("trial", "saw", "kept")] * 2)
    assert on_workers.split()[-1] == "2"
    assert "This node has no folder" in elsewhere
