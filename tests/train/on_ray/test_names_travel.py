"""What a `%%distributed` cell reads is sent, and what it assigns comes back."""

import numpy as np
import pytest
import ray

from glue_ray_magics.train.errors import TrainingError, TravelError, WorkerError
from tests.support.notebook import wait_until


def test_each_node_has_a_worker_that_holds_no_cpu(shell):
    ranks = shell.on_ranks("(rank, world_size, ray.get_runtime_context().get_node_id())")
    assert [found[:2] for found in ranks] == [(0, 2), (1, 2)]
    assert ranks[0][2] != ranks[1][2]
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def test_definitions_and_data_go_out_and_results_come_back(shell):
    shell.run("""
        import xml.dom.minidom
        factor = 2
        def scale(value):
            return value * factor
        class Box:
            def total(self, frame):
                return scale(frame["a"].sum())
        frame, seen, reference = pd.DataFrame({"a": [1, 2]}), [], ray.put("stored")
    """)
    outcome = shell.run("""
        %%distributed
        box = Box()
        total = box.total(frame) + rank
        seen.append(ray.get(reference))
        x *= 0
        tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
        def later():
            return factor
        total + 1
    """)
    assert (shell["total"], shell["seen"], shell["tag"], outcome.value) == (6, ["stored"], "a", 7)
    assert type(shell["box"]) is shell["Box"]
    assert not shell["x"].any()
    assert shell.run("factor = 5; later()").value == 5


def test_a_value_is_sent_again_only_if_it_changed(shell):
    before = shell["x"]
    first = shell.on_ranks("id(x)")
    assert shell.on_ranks("id(x)") == first
    assert shell["x"] is before
    shell.run("x[3, 2] = 7")
    assert shell.on_ranks("x[3, 2]") == [7, 7]


def test_each_rank_keeps_its_own_value_until_the_session_changes_it(shell):
    shell.run("%%distributed\nmine = rank * 10\nif rank == 0:\n    only = 'chief'")
    assert shell.on_ranks("(mine, only)") == [(0, "chief"), (10, "chief")]
    shell.run("mine = 3")
    assert shell.on_ranks("mine") == [3, 3]


def test_an_assignment_comes_back_even_if_the_worker_had_that_value(shell):
    shell.run("%%distributed\nsame = 1\nmaybe = 1")
    shell.run("same = maybe = 2")
    shell.run("%%distributed\nsame = 1\nif not same:\n    maybe = 3")
    assert (shell["same"], shell["maybe"]) == (1, 2)


def test_deleting_works_in_both_directions(shell):
    shell.run("%%distributed\nfirst = second = 1")
    shell.run("del first")
    shell.run("%%distributed\ndel second")
    assert "second" not in shell.names
    assert shell.attempt("%%distributed\nfirst").error.kind == "NameError"


def test_what_cannot_travel_stays_on_the_workers(shell):
    outcome = shell.run("%%distributed\ncounter = (n for n in range(9))")
    assert "`counter` stays on the workers" in outcome.err
    assert "counter" not in shell.names
    assert shell.on_ranks("next(counter)") + shell.on_ranks("next(counter)") == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ("(n for n in [])", "Create it inside the cell"),
        ("tf.data.Dataset.from_generator(lambda g=(n for n in []): g, tf.int32)", "Create it"),
        ("keras.Input((1,))", "Make the model"),
    ],
)
def test_a_needed_value_that_cannot_travel_is_named(shell, value, advice):
    shell.run(f"stuck = {value}")
    for code in ("print(stuck)", "stuck = [stuck]"):
        error = shell.attempt(f"%%distributed\n{code}").error
        assert isinstance(error, TravelError)
        assert "`stuck`" in str(error)
        assert advice in str(error)
    shell.run("%%distributed\nstuck = 1\nprint(stuck)")


def test_models_that_share_layers_still_do_and_are_trained_in_place(either_keras):
    shell = either_keras
    shell.run("""
        body = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        whole = keras.Sequential([keras.Input((4,)), body, keras.layers.Dense(1)])
        whole.compile("adam", "mse")
        alias, start = whole, body.get_weights()[0]
    """)
    shell.run("""
        %%distributed
        whole.fit(x, y, batch_size=16, verbose=0)
        trained = body.get_weights()[0]
    """)
    assert shell["whole"] is shell["alias"]
    assert not np.array_equal(shell["start"], shell["trained"])
    np.testing.assert_array_equal(shell["body"].get_weights()[0], shell["trained"])
    shell.run("whole.fit(x, y, batch_size=16, verbose=0)")
    assert shell.on_ranks("int(whole.optimizer.iterations.numpy())") == [8, 8]


def test_a_layer_finds_the_globals_that_travel_with_its_model(shell):
    shell.run("""
        never_sent_before = 3.0
        class Stretch(keras.layers.Layer):
            def call(self, rows):
                return rows * never_sent_before
        stretched = keras.Sequential([keras.Input((4,)), Stretch()])
    """)
    assert shell.run("%%distributed\nfloat(stretched(np.ones((1, 4)))[0, 0])").value == 3.0


def test_a_subclassed_model_comes_back_ordinary_with_its_optimizer(either_keras):
    shell = either_keras
    shell.run("""
        %%distributed
        class Net(keras.Model):
            def __init__(self, head):
                super().__init__()
                self.head = head
            def call(self, x):
                return self.head(x) if x.shape[-1] == 4 else x
        model = Net(keras.layers.Dense(1))
        model.compile("adam", "mse")
        model.fit(x, y, batch_size=16, verbose=0)
        there = model.predict(x)
    """)
    model = shell["model"]
    np.testing.assert_allclose(model.predict(shell["x"], verbose=0), shell["there"], atol=1e-6)
    assert model.distribute_strategy.num_replicas_in_sync == 1
    assert np.abs(model.optimizer.variables[-1].numpy()).sum() > 0
    model.fit(shell["x"], shell["y"], batch_size=16, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 8


def test_other_ranks_output_shows_only_where_it_differs(shell):
    outcome = shell.run("""
        %%distributed
        import sys
        print("same")
        print("I am", rank)
        print("warned", file=sys.stderr)
    """)
    assert outcome.out == "same\nI am 0\n[rank 1] I am 1\n"
    assert outcome.err == "warned\n"


def test_no_scope_leaves_the_strategy_to_the_cell(shell):
    shell.run("""
        %%distributed --no-scope
        scoped = tf.distribute.has_strategy()
        total = int(strategy.reduce("SUM", strategy.run(lambda: tf.constant(rank + 1)), None))
    """)
    assert (shell["scoped"], shell["total"]) == (False, 3)


def test_shell_commands_are_refused_with_advice(shell):
    error = shell.attempt("%%distributed\n!echo hello").error
    assert isinstance(error, TrainingError)
    assert "ordinary cell" in str(error)


def test_a_syntax_error_has_the_editors_line_number(shell):
    assert shell.attempt("%%distributed\n\na = 1\nb = = 2").error.lineno == 4


def test_await_is_refused_before_anything_runs_and_the_advice_works(shell):
    cell = "%%distributed\nimport asyncio\nopen('ran', 'w').close()\nslept = {}"
    error = shell.attempt(cell.format("await asyncio.sleep(0, 5)")).error
    assert "use asyncio.run() here" in str(error)
    assert not shell.run("os.path.exists('ran')").value
    shell.run(cell.format("asyncio.run(asyncio.sleep(0, 5))"))
    assert shell["slept"] == 5


def test_mixing_keras_versions_gets_a_hint(shell):
    code = "import keras as keras3\ntf.keras.Sequential([keras3.layers.Dense(1)])"
    error = shell.attempt(f"%%distributed\n{code}").error
    assert isinstance(error, WorkerError)
    assert "%keras_version" in str(error)
    assert "%keras_version" in shell.attempt(code).err
    assert "%keras_version" not in shell.attempt("tf.keras.Sequential([1])").err


def test_a_cell_can_be_profiled(shell):
    shell.run("%%distributed\npass")
    code = "import cProfile\nwith cProfile.Profile() as _profile:\n    profiled = 1\ndel _profile"
    shell.run(f"%%distributed\n{code}")
    assert shell["profiled"] == 1


def test_each_figure_is_shown_once(shell):
    outcome = shell.run("""
        %%distributed
        import matplotlib.pyplot as plt
        plt.plot([1, 2])
        plt.show()
        figure = plt.figure()
    """)
    assert outcome.out.count("<Figure size") == 2
