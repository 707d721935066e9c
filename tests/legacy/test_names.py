"""The table of old names, the notice, and the import hook over a stand-in for Ray's folders."""

import subprocess
import sys
import textwrap

import pytest

from glue_ray_magics.legacy import names, notice, reference

pytestmark = pytest.mark.no_ray


def test_docs_page_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page()


def test_no_name_is_listed_twice():
    listed = [name for row in names.TABLE for name in (row.name, *row.also)]
    assert len(listed) == len(set(listed))


def test_a_member_of_a_class_is_placed_in_its_module():
    row = names.OldName("ray.data.Dataset.repeat", "", also=("ray.air.Checkpoint",))
    assert list(row.places()) == [("ray.data", "Dataset.repeat"), ("ray.air", "Checkpoint")]


@pytest.mark.parametrize("callback_first", [True, False])
def test_the_notice_comes_once_and_names_the_first_use(monkeypatch, callback_first):
    monkeypatch.setattr(notice, "_state", notice._State())
    lines = []
    if callback_first:
        notice.announce_with(lines.append)
        assert lines == []
    notice.note_use("ray.air.Checkpoint")
    if not callback_first:
        notice.announce_with(lines.append)
    notice.note_use("ray.tune.checkpoint_dir")
    assert len(lines) == 1
    assert "ray.air.Checkpoint" in lines[0]
    assert "\n" not in lines[0]


def run_over_empty_ray(folder, code, *extra_files):
    for name in ("__init__.py", "air/__init__.py", "train/__init__.py", *extra_files):
        path = folder / "ray" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    script = "import sys\nfrom glue_ray_magics.legacy import install\n" + textwrap.dedent(code)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=False
    )
    return (done.stdout + done.stderr).strip().splitlines()[-1]


def test_install_loads_neither_ray_nor_the_tables(tmp_path):
    code = """
        finders = len(sys.meta_path)
        install()
        install()
        loaded = [name for name in sys.modules if name == "ray" or name.endswith("legacy.names")]
        print(loaded, len(sys.meta_path) - finders)
    """
    assert run_over_empty_ray(tmp_path, code) == "[] 1"


@pytest.mark.parametrize("start", ["install()", "import ray.train; install()"])
@pytest.mark.parametrize(
    ("use", "error"),
    [
        ("from ray.train import Trainer", "ModuleNotFoundError"),
        ("import ray.train; ray.train.Trainer", "AttributeError"),
    ],
)
def test_a_removed_name_names_its_replacement(tmp_path, start, use, error):
    last_line = run_over_empty_ray(tmp_path, f"{start}\n{use}")
    assert last_line.startswith(f"{error}: Ray removed ray.train.Trainer")
    assert last_line.endswith("Use TensorflowTrainer or TorchTrainer.")


def test_a_removed_part_of_rllib_names_its_replacement(tmp_path):
    code = "install()\nfrom ray.rllib.agents.ppo import PPOTrainer"
    assert run_over_empty_ray(tmp_path, code, "rllib/__init__.py").endswith("ray.rllib.algorithms.")


def test_a_name_that_never_existed_fails_as_usual(tmp_path):
    last_line = run_over_empty_ray(tmp_path, "install()\nimport ray.air.callbacks.nothing")
    assert last_line == "ModuleNotFoundError: No module named 'ray.air.callbacks.nothing'"


def test_ray_itself_still_gets_a_name_that_we_override(tmp_path):
    (tmp_path / "ray" / "air").mkdir(parents=True)
    (tmp_path / "ray" / "air" / "config.py").write_text("DatasetConfig = 'stub'")
    (tmp_path / "ray" / "user.py").write_text("from ray.air.config import DatasetConfig")
    code = """
        install()
        import ray.user
        from glue_ray_magics.legacy import notice
        print(ray.user.DatasetConfig, notice.in_use())
    """
    assert run_over_empty_ray(tmp_path, code) == "stub False"


def test_a_ray_with_the_old_names_is_left_alone(tmp_path):
    code = """
        install()
        import importlib.util, ray.air
        print("__getattr__" in vars(ray.air), importlib.util.find_spec("ray.air.callbacks"))
    """
    assert run_over_empty_ray(tmp_path, code, "air/checkpoint.py") == "False None"
