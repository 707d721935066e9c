"""Three workers, and last batches of fewer rows than that. These replace the warm group."""

import re
from pathlib import Path

import pytest

from tests.train.on_ray import kinds
from tests.train.on_ray.comparing import assert_close, assert_same_result, results

pytestmark = pytest.mark.full

THREE = "--workers 3"
PROGRAMS = sorted((Path(__file__).parents[2] / "programs").glob("*.py"))
QUICK = {"distillation": "keras2", "imbalanced_classes": "keras3", "triplet_embedding": "keras3"}


@pytest.mark.parametrize(
    ("kind", "either_keras"),
    [
        ("a step with its own mean", "keras3"),
        ("a loss that mixes rows", "keras2"),
        ("dropout and noise", "keras2"),
        ("batch normalisation", "keras3"),
    ],
    indirect=["either_keras"],
)
def test_a_fit_gives_one_processs_result(either_keras, kind):
    assert_same_result(either_keras, kinds.DIVIDED[kind], options=THREE)


def test_so_does_a_loop_in_which_two_ranks_end_with_no_rows(shell):
    assert_same_result(shell, kinds.SHARDED_LOOP, says="averaged over", options=THREE)


def run_program(shell, source, magic, folder, monkeypatch):
    parts = dict(re.findall(r"^# %% (\w+)\n(.*?)(?=^# %% |\Z)", source, re.M | re.S))
    folder.mkdir()
    monkeypatch.chdir(folder)
    shell.run("keras.backend.clear_session(); extra = {}")
    for cell in (parts["setup"], magic + parts["train"], parts.get("after", "pass")):
        shell.run(cell)
    return results(shell)


@pytest.mark.parametrize(
    ("program", "either_keras"),
    [
        pytest.param(
            path,
            keras,
            id=f"{path.stem}-{keras}",
            marks=() if QUICK.get(path.stem) == keras else pytest.mark.soak,
        )
        for path in PROGRAMS
        for keras in ("keras2", "keras3")
        if not re.search(rf"^# keras: [^{keras[-1]}]", path.read_text(), re.M)
    ],
    indirect=["either_keras"],
)
def test_so_does_a_whole_program(either_keras, program, tmp_path, monkeypatch):
    source = program.read_text()
    if either_keras["keras"].__name__ != "keras":
        source = source.replace("import keras\n", "from tensorflow import keras\n")
        source = source.replace("from keras import", "from tensorflow.keras import")
    wanted = run_program(either_keras, source, "", tmp_path / "alone", monkeypatch)
    magic = f"%%distributed {THREE}\n"
    found = run_program(either_keras, source, magic, tmp_path / "divided", monkeypatch)
    if "\n# random" in source:
        for name in (name for name in wanted["history"] if "loss" in name):
            assert found["history"][name][-1] == pytest.approx(wanted["history"][name][-1], rel=0.2)
    else:
        assert_close(found, wanted)
