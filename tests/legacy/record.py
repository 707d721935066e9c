"""Records what the programs in programs/ give on an old Ray, into recorded/.

    PYTHON tests/legacy/record.py train_session data ... checkpoint

PYTHON is a 3.9 with Ray 2.4.0 (2.0.1 for train_tensorflow_2_0); each record lists its packages.
"""

import importlib.metadata
import json
import sys
from pathlib import Path

import ray

HERE = Path(__file__).parent
PACKAGES = {"ray", "numpy", "pandas", "pyarrow", "tensorflow", "torch", "xgboost", "xgboost-ray"}


def run_program(name):
    # Under this name its functions are pickled by value, as those of a notebook are.
    namespace = {"__name__": "__main__"}
    path = HERE / "programs" / f"{name}.py"
    exec(compile(path.read_text(encoding="utf-8"), str(path), "exec"), namespace)
    return namespace["main"]()


def record(name):
    installed = {
        each.metadata["Name"].lower().replace("_", "-"): each.version
        for each in importlib.metadata.distributions()
    }
    content = {
        "command": f"python3.{sys.version_info.minor} tests/legacy/record.py {name}",
        "packages": {package: installed[package] for package in sorted(PACKAGES & set(installed))},
        "values": run_program(name),
    }
    (HERE / "recorded" / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def record_checkpoint():
    """A checkpoint as Ray 2.4 saved it, with a fitted preprocessor."""
    import numpy as np
    from ray.data.preprocessors import Chain, Concatenator, StandardScaler
    from ray.train.tensorflow import TensorflowCheckpoint

    class Model:
        def get_weights(self):
            return [np.array([[2.0], [3.0]]), np.array([1.0])]

    preprocessor = Chain(StandardScaler(["a"]), Concatenator(exclude=["y"]))
    preprocessor.fit(ray.data.from_items([{"a": a, "b": 0.0, "y": 0} for a in (1.0, 3.0)]))
    checkpoint = TensorflowCheckpoint.from_model(Model(), preprocessor=preprocessor)
    checkpoint.to_directory(HERE / "recorded" / "checkpoint")
    (HERE / "recorded" / "checkpoint.bytes").write_bytes(checkpoint.to_bytes())


if __name__ == "__main__":
    ray.init(num_cpus=8, object_store_memory=200_000_000, include_dashboard=False)
    for program in sys.argv[1:]:
        if program == "checkpoint":
            record_checkpoint()
        else:
            record(program)
