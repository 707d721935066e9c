"""Checkpoints between dicts, folders, bytes and URIs, and through the object store."""

import os
import pathlib
import pickle
import tempfile

import ray
from ray.air import Checkpoint
from ray.data.preprocessors import Concatenator


def own_keys(checkpoint):
    return {key: value for key, value in checkpoint.to_dict().items() if not key.startswith("_")}


def read_nested(checkpoint):
    with checkpoint.as_directory() as folder:
        return pathlib.Path(folder, "sub", "wéights.txt").read_text()


def main():
    values = {}
    scratch = tempfile.mkdtemp()
    from_dict = Checkpoint.from_dict({"epoch": 3, "weights": [1.5, 2.5]})
    values["dict"] = own_keys(from_dict)
    values["dict has no path"] = [from_dict.path, from_dict.uri]
    values["bytes"] = own_keys(Checkpoint.from_bytes(from_dict.to_bytes()))
    folder = from_dict.to_directory(os.path.join(scratch, "a"))
    values["folder"] = own_keys(Checkpoint.from_directory(folder))
    with open(os.path.join(folder, "dict_checkpoint.pkl"), "rb") as file:
        values["dict file"] = pickle.load(file)["epoch"]
    from_dict.to_uri(f"file://{scratch}/b")
    values["uri"] = own_keys(Checkpoint.from_uri(f"file://{scratch}/b"))

    source = pathlib.Path(scratch, "c")
    (source / "sub").mkdir(parents=True)
    (source / "sub" / "wéights.txt").write_text("0.25")
    from_folder = Checkpoint.from_directory(source)
    values["folder uri"] = from_folder.uri == f"file://{source.resolve()}"
    values["files as dict"] = sorted(own_keys(from_folder))
    values["files through dict"] = read_nested(Checkpoint.from_dict(from_folder.to_dict()))
    values["files through bytes"] = read_nested(Checkpoint.from_bytes(from_folder.to_bytes()))
    reference = ray.put(from_folder)
    source.rename(source.with_name("moved"))
    values["files through a task"] = ray.get(ray.remote(read_nested).remote(reference))

    values["no preprocessor"] = from_dict.get_preprocessor()
    from_dict.set_preprocessor(Concatenator(exclude=["label"]))
    again = Checkpoint.from_directory(from_dict.to_directory(os.path.join(scratch, "d")))
    values["preprocessor"] = Checkpoint.from_bytes(again.to_bytes()).get_preprocessor().exclude
    return values
