"""Nothing that the release named may go. Additions are welcome."""

import ast
import json
import pkgutil
import re
from pathlib import Path

import pytest

import glue_ray_magics
from glue_ray_magics import train
from glue_ray_magics.cli import main
from glue_ray_magics.cluster.kernel.distributed_magic import parse_options
from glue_ray_magics.legacy.names import TABLE
from glue_ray_magics.settings.table import SETTINGS
from glue_ray_magics.train.data.shards import shard
from glue_ray_magics.train.frameworks import FRAMEWORKS
from tests.released.examples import RECORDED
from tests.released.signatures import parameters_of
from tests.support.notebook import Notebook

RELEASED = json.loads((RECORDED / "names" / "public.json").read_text())
PACKAGE = Path(glue_ray_magics.__file__).parent


def usage_words(usage):
    return set(re.findall(r"[\w%-]+", usage))


def test_each_magic_is_registered_and_takes_what_it_took(tmp_path):
    with Notebook(tmp_path) as notebook:
        listing = "%%local\nprint(get_ipython().magics_manager.lsmagic_docs(brief=True))"
        registered = eval(notebook.run(listing).stdout)
        help_lines = notebook.run("%help").displays[0]["text/markdown"].splitlines()
    for usage in RELEASED["magics"]:
        label = usage.split()[0]
        assert label.lstrip("%") in registered["cell" if label.startswith("%%") else "line"]
        (row,) = (line for line in help_lines if re.match(rf"\| `{label}[ `]", line))
        assert usage_words(usage) <= usage_words(row.split("`")[1])


@pytest.mark.parametrize("option", RELEASED["distributed_options"])
def test_distributed_takes_each_option(option):
    assert parse_options(option.replace("N", "2")) != parse_options("")


def test_each_setting_keeps_its_spelling_default_and_sources():
    for name, released in RELEASED["settings"].items():
        setting = SETTINGS[name]
        assert (setting.label, repr(setting.default)) == (released["written"], released["default"])
        variables = [setting.own_variable, *setting.aws_names, *setting.variables]
        # The order decides which of two variables wins.
        kept = [each for each in variables if each in released["variables"]]
        assert kept == released["variables"]
        assert set(released["glue_arguments"]) <= set(setting.glue_arguments)


def test_the_package_still_holds_each_variable_that_is_no_setting():
    source = "".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    assert [name for name in RELEASED["other_variables"] if f'"{name}"' not in source] == []


@pytest.mark.parametrize("command", RELEASED["commands"], ids=lambda name: name or "glue-ray")
def test_each_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit) as ended:
        main([*command.split(), "--help"])
    assert ended.value.code == 0
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert set(RELEASED["commands"][command]) - {"--help"} <= usage_words(usage)


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_each_call_that_was_valid_means_the_same(name):
    if name == "shard":
        today = parameters_of(shard)[2:]
    else:
        today = parameters_of(pkgutil.resolve_name(f"{train.__name__}:{name}"))
    released = RELEASED["signatures"][name]
    by_position = [each for each in released if each["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert today[: len(by_position)] == by_position
    assert [each for each in released if each not in today] == []
    added = [each for each in today if each not in released]
    assert all(each["default"] is not None or each["kind"].startswith("VAR_") for each in added)


def test_the_workers_code_still_binds_each_name_of_a_cell():
    """Only a group on Ray has the namespace itself, and the tests of training use that."""
    bound = {name for framework in FRAMEWORKS for name in framework.names}
    for path in (PACKAGE / "train").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Dict):
                bound |= {key.value for key in node.keys if isinstance(key, ast.Constant)}
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "update":
                bound |= {each.arg for each in node.keywords}
    assert set(RELEASED["names_on_workers"]) <= bound


@pytest.mark.parametrize("path", RELEASED["errors"])
def test_each_error_is_caught_as_it_was(path):
    error = pkgutil.resolve_name(path)
    # Scripts read this name in a failed cell's reply.
    assert error.__name__ == path.rpartition(".")[2]
    for base in RELEASED["errors"][path]:
        assert issubclass(error, pkgutil.resolve_name(base))


def test_each_name_of_ray_air_is_still_provided():
    provided = {name for row in TABLE if row.ours for name in (row.name, *row.also)}
    assert set(RELEASED["old_ray_names"]) <= provided
