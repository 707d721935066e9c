"""The names that users' notebooks, programs and scripts can hold."""

import argparse
import inspect
import re
from pathlib import Path

import glue_ray_magics
from glue_ray_magics import cli, train
from glue_ray_magics.cluster.distributed_magic import USAGE
from glue_ray_magics.legacy import names as old_ray_names
from glue_ray_magics.link import errors as link_errors
from glue_ray_magics.notebook import reference
from glue_ray_magics.session.settings_table import SETTINGS
from glue_ray_magics.train import errors as train_errors
from glue_ray_magics.train import shards, worker
from tests.released.record.values import write_json
from tests.released.signatures import parameters_of


def _settings():
    return {
        name: {
            "written": setting.label,
            "default": repr(setting.default),
            "variables": [setting.own_variable, *setting.aws_names, *setting.variables],
            "glue_arguments": setting.glue_arguments,
        }
        for name, setting in SETTINGS.items()
    }


def _other_variables():
    """Those that the manual names, and that belong to no setting."""
    pages = (Path(glue_ray_magics.__file__).parents[1] / "docs").glob("*.md")
    named = {name for page in pages for name in re.findall(r"GLUE_RAY_[A-Z_]+", page.read_text())}
    return sorted(named - {setting.own_variable for setting in SETTINGS.values()})


def _commands():
    def words(parser):
        actions = [each for each in parser._actions if each is not commands]
        return [
            word for each in actions for word in each.option_strings or [each.metavar or each.dest]
        ]

    top = cli._parser()
    (commands,) = (each for each in top._actions if isinstance(each, argparse._SubParsersAction))
    return {"": words(top), **{name: words(each) for name, each in commands.choices.items()}}


def _signatures():
    found = {"shard": parameters_of(shards.shard)[1:]}  # a cell's `shard` has the rank bound
    for kind in (train.TFTrainer, train.TFEstimator):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name == "__init__" or not name.startswith("_"):
                found[f"{kind.__name__}.{name}"] = parameters_of(method)
    return found


def _names_on_workers():
    given = re.search(r"namespace\.update\(\n(.*?)\n +\)", inspect.getsource(worker), re.DOTALL)
    return re.findall(r"^ +(\w+)=", given[1], re.MULTILINE)


def _errors():
    def path(kind):
        return f"{kind.__module__}.{kind.__name__}"

    return {
        path(kind): [path(base) for base in kind.__bases__]
        for module in (link_errors, train_errors)
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if kind.__module__ == module.__name__ and not name.startswith("_")
    }


def record(folder):
    usages = [usage for rows in reference._sections().values() for usage, _ in rows]
    content = {
        "magics": [usage for usage in usages if usage.startswith("%")],
        "distributed_options": re.findall(r"\[(--[^]]+)\]", USAGE),
        "settings": _settings(),
        "other_variables": _other_variables(),
        "commands": _commands(),
        "signatures": _signatures(),
        "estimator_options": sorted(train.estimator._EXTRAS),
        "names_on_workers": _names_on_workers(),
        "errors": _errors(),
        "old_ray_names": [
            name for row in old_ray_names.TABLE if row.ours for name in (row.name, *row.also)
        ],
    }
    write_json(folder / "public.json", content)
