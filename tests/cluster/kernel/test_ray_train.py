"""Ray Train as it is today, inside a session."""

import pytest

from tests.support.notebook import wait_until

TRAINER = """
import time
from ray.train import RunConfig, ScalingConfig
from ray.train.tensorflow import TensorflowTrainer

def fit(seconds, fail=False, workers=2):
    def train():
        print("training")
        time.sleep(seconds)
        if fail:
            raise KeyError("on a worker")

    storage = RunConfig(storage_path=os.path.abspath("results"))
    scaling = ScalingConfig(num_workers=workers)
    return TensorflowTrainer(train, scaling_config=scaling, run_config=storage).fit()
"""


@pytest.mark.soak
def test_an_interrupted_fit_frees_its_cpus_and_the_next_is_quiet(open_notebook):
    notebook = open_notebook()
    notebook.run(f"import os\n{TRAINER}")
    cell = notebook.start("fit(500); print('went on')")
    notebook.wait_for(lambda: cell.stdout.count("training") == 2, 200, cell)
    notebook.interrupt()
    assert notebook.finish(cell).ename == "KeyboardInterrupt"
    assert "went on" not in cell.stdout
    free = "ray.available_resources().get('CPU') == ray.cluster_resources()['CPU']"
    wait_until(lambda: notebook.evaluate(free), 10, "free CPUs")

    second = notebook.run("fit(0);")
    assert second.stdout.count("training") == 2
    assert len(second.text.splitlines()) <= 6, second.text

    failed = notebook.fail("fit(0, fail=True)")
    assert "KeyError: 'on a worker'" in failed.traceback
    assert "in train" in failed.traceback

    assert notebook.fail("fit(0, workers=5000)", timeout=100).ename == "ResourceError"
    wait_until(lambda: notebook.evaluate(free), 10, "free CPUs")
