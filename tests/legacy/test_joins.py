"""Every place where the layer joins Ray still exists. No cluster is needed."""

import importlib
import inspect
import json
import subprocess
import sys

import pytest

from glue_ray_magics.legacy import ray_private

pytestmark = pytest.mark.no_ray

# In a process of its own, because the layer cannot be taken off again.
FIND_BROKEN_JOINS = """
import functools, importlib, importlib.util, json, sys
import glue_ray_magics.legacy as legacy
from glue_ray_magics.legacy import adapting, names, patches

absent = [f"ray.train.{n}" for n in ("torch", "xgboost") if not importlib.util.find_spec(n)]
modules = {patch.module for patch in patches.PATCHES} - set(absent)
if sys.argv[1] == "after":
    for module in sorted(modules):
        importlib.import_module(module)
legacy.install()
notices = []
legacy.announce_with(notices.append)

def find(module, target):
    return functools.reduce(getattr, target.split("."), importlib.import_module(module))

broken = []
for patch in patches.PATCHES:
    if patch.module in modules:
        if find(patch.module, patch.target).__code__.co_filename != adapting.__file__:
            broken.append(patch.target)
if notices:
    broken.append("importing Ray counts as using an old name")
from ray.tune.impl import tuner_internal
if tuner_internal.run is not find("ray.tune", "run"):
    broken.append("Tuner does not call our tune.run")

for patch in patches.PATCHES:
    if patch.module in modules:
        adapting.load(patch.around)
for row in names.TABLE:
    for module, target in row.places() if row.ours else ():
        if module not in absent:
            ours, found = adapting.load(row.ours), find(module, target)
            if found is not ours and not isinstance(found, adapting._OldMember):
                broken.append(row.name)
print(json.dumps([broken, len(notices)]))
"""


@pytest.mark.full
@pytest.mark.parametrize("when", ["before", "after"])
def test_each_patch_and_name_takes_hold(when):
    command = [sys.executable, "-c", FIND_BROKEN_JOINS, when]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[], 1]


@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("ray.train._internal.session", "def get_session("),
        ("ray.train._internal.session", "class _TrainingResult"),
        ("ray.train._internal.session", "def _report_training_result("),
        ("ray.train._internal.session", "self.loaded_checkpoint = "),
        ("ray.train._internal.storage", "def _check_validation_file("),
        ("ray.train._internal.storage", "def _update_checkpoint_index("),
        ("ray.train._internal.backend_executor", "initialization_hook"),
        ("ray._private.worker", "def should_capture_child_tasks_in_placement_group("),
        ("ray.train.v2._internal.util", "def _in_ray_train_worker("),
        ("ray.train.base_trainer", "self._log_v2_deprecation_warnings()"),
        ("ray.train.base_trainer", "_handles_checkpoint_freq"),
        ("ray.train.base_trainer", "_handles_checkpoint_at_end"),
        ("ray.train.data_parallel_trainer", "self._backend_executor_cls("),
        ("ray.train.data_parallel_trainer", "self._propagate_results("),
        ("ray.tune.trainable.trainable", f'"{ray_private.TRAINABLE_DICT_FILE}"'),
        ("ray.tune.trainable.trainable", "self._storage = "),
        ("ray.tune.analysis.experiment_analysis", "def _get_trial_checkpoints_with_metric("),
        ("ray.tune.tune", "_entrypoint == AirEntrypoint.TRAINER"),
        ("ray.tune.tune", "runner = TuneController("),
        ("ray.data._internal.progress", f'"{ray_private.PROGRESS_WARNING_KEY}"'),
        ("ray.data.preprocessor", "self._stat_computation_plan = "),
        ("ray.data.preprocessor", "_is_fittable = True"),
        ("ray.data.context", "enable_arrow_backed_pandas_conversion"),
        ("ray.data.dataset", "_deep_copy: bool"),
    ],
)
def test_rays_private_names_have_not_moved(module, text):
    assert text in inspect.getsource(importlib.import_module(module))
