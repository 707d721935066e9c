"""Cells that use tf.distribute get a real strategy. These run last: its server stays."""

import numpy as np
import pytest

from tests.train.on_ray import kinds
from tests.train.on_ray.comparing import assert_close, results

BUILD = kinds.DENSE.format("") + 'model.compile("adam", "mse", metrics=["mae"])\n'


def test_a_model_passes_between_the_two_kinds_of_cell(either_keras):
    shell, fit = either_keras, kinds.FIT.format("")
    start = f"keras.utils.set_random_seed(1); extra = {{}}\n{BUILD}"
    shell.run(start + 3 * fit)
    wanted = results(shell)
    shell.run(f"%%distributed\n{start}{fit}")
    used = shell.run(f"%%distributed\n{fit}type(model.distribute_strategy) is type(strategy)")
    assert used.value is True
    assert "may differ" not in used.err
    shell.run(f"%%distributed\n{fit}")
    assert_close(results(shell), wanted)


@pytest.mark.full
def test_a_step_that_divides_by_the_replicas_is_not_divided_twice(either_keras):
    shell, start = either_keras, "keras.utils.set_random_seed(1)\n"
    loss = (
        "tf.reduce_mean((guess - labels) ** 2) / tf.distribute.get_strategy().num_replicas_in_sync"
    )
    cell = start + kinds.own_step(loss).replace("5.0", "1e9").replace("=21", "=16")
    shell.run(cell)
    wanted = shell["model"].get_weights()[0]
    assert "may differ from one process's" in shell.run(f"%%distributed\n{cell}").err
    np.testing.assert_allclose(shell["model"].get_weights()[0], wanted, atol=1e-4)


@pytest.mark.parametrize("use", ["replicas.count()", "count()", "Counter().count()"])
def test_code_in_the_users_own_module_gets_a_strategy_too(shell, tmp_path, monkeypatch, use):
    (tmp_path / "replicas.py").write_text(
        "import tensorflow as tf\n"
        "def inner(): return tf.distribute.get_strategy().num_replicas_in_sync\n"
        "def count(): return inner()\n"
        "def plain(): return getattr(tf, 'Distribute'.lower()).has_strategy()\n"
        "class Counter:\n    def count(self): return inner()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    shell.run("import replicas; from replicas import Counter, count")
    assert shell.run(f"%%distributed\n{use}").value == 2
    assert shell.run("%%distributed\nreplicas.plain()").value is False
