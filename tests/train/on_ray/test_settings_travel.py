"""What earlier cells set up for the whole process holds on the workers, and the reverse."""

from textwrap import dedent

import numpy as np
import pandas as pd
import pytest

DRAW = """
drawn = [
    random.random(),
    np.random.rand(),
    float(tf.random.uniform(())),
    float(tf.random.get_global_generator().normal(())),
    float(keras.initializers.RandomNormal()((1,))[0]),
    float(keras.random.normal(())) if hasattr(keras, "random") else 0,
    keras.layers.Dense(1).name,
]
"""


def test_seeded_streams_and_layer_names_run_on_through_a_cell(either_keras):
    shell = either_keras
    start = """
        import random
        keras.backend.clear_session()
        keras.utils.set_random_seed(5)
        tf.random.get_global_generator().reset_from_seed(5)
    """

    def three_draws(magic):
        shell.run(start)
        return [shell.run(f"{first}{DRAW}drawn").value for first in ("", magic, "")]

    expected = three_draws("")
    assert three_draws("%%distributed") == expected
    shell.run(start)
    assert shell.on_ranks("(random.random(), np.random.rand(), float(tf.random.uniform(())))") == (
        [tuple(expected[0][:3])] * 2
    )


def test_unseeded_ranks_draw_what_the_session_would(shell):
    shell.run("""
        import random
        random.seed()
        np.random.seed()
        python_stream, numpy_stream = random.Random(), np.random.RandomState()
        python_stream.setstate(random.getstate())
        numpy_stream.set_state(np.random.get_state())
    """)
    first, second = [(shell["python_stream"].random(), shell["numpy_stream"].rand()) for _ in "12"]
    assert shell.on_ranks("(random.random(), np.random.rand())") == [first, first]
    assert shell.run("random.random(), np.random.rand()").value == second


def test_other_libraries_options_hold(shell):
    with pd.option_context("display.max_rows", 7), np.printoptions(precision=2):
        seen = shell.on_ranks("(pd.get_option('display.max_rows'), str(np.float64([1 / 3])))")
    assert seen == [(7, "[0.33]")] * 2
    assert shell.on_ranks("pd.get_option('display.max_rows')") == [60, 60]


def test_variables_hold_in_both_directions_but_not_a_nodes_own(shell, monkeypatch):
    read = "[os.getenv(name) for name in ('STAGE', 'SHARE', 'CUDA_VISIBLE_DEVICES')]"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    shell.run("%env STAGE=trial")
    shell.run("%%distributed\nos.environ['SHARE'] = str(rank)")
    assert shell.on_ranks(read) == [["trial", "0", "-1"], ["trial", "1", "-1"]]
    assert shell.run(read).value == ["trial", "0", "3"]
    shell.run("del os.environ['STAGE'], os.environ['SHARE']")
    assert shell.on_ranks(read) == [[None, None, "-1"]] * 2


def test_the_path_and_the_folder_hold_in_both_directions(shell, tmp_path, monkeypatch):
    for name in ("near", "far"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}_module.py").write_text(f"def where():\n    return {name!r}")
    monkeypatch.syspath_prepend(tmp_path / "near")
    assert shell.on_ranks("__import__('near_module').where()") == ["near"] * 2
    shell.run("""
        %%distributed
        import sys
        os.chdir("far")
        sys.path.append(os.getcwd())
        from far_module import where
        keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save("there.keras")
    """)
    assert shell.run("where(), os.getcwd()").value == ("far", str(tmp_path / "far"))
    assert (tmp_path / "far" / "there.keras").exists()


def test_registered_classes_load_on_either_side(either_keras):
    shell = either_keras
    layer = """
        @keras.utils.register_keras_serializable("travel")
        class {name}(keras.layers.Layer):
            def call(self, rows):
                return rows * {factor}
        keras.Sequential([keras.Input((1,)), {name}()]).save("{name}.keras")
    """
    load = "float(keras.models.load_model('{}.keras')(np.ones((1, 1)))[0, 0])"
    shell.run(
        "registered_factor = 3" + dedent(layer.format(name="Here", factor="registered_factor"))
    )
    assert shell.on_ranks(load.format("Here")) == [3, 3]
    shell.run("%%distributed" + dedent(layer.format(name="There", factor=5)))
    assert shell.run(load.format("There")).value == 5
    shell.run(layer.format(name="There", factor=7))
    assert shell.on_ranks(load.format("There")) == [7, 7]


def test_what_a_registered_function_reads_does_not_stop_other_cells(shell):
    shell.run("""
        cannot_travel = (n for n in [])
        keras.utils.get_custom_objects()["stuck"] = lambda rows: next(cannot_travel)
    """)
    try:
        assert shell.on_ranks("rank") == [0, 1]
        error = shell.attempt("%%distributed\nkeras.activations.get('stuck')(1)").error
        assert "`cannot_travel` (generator), which cannot be sent" in str(error)
    finally:
        shell.run("del keras.utils.get_custom_objects()['stuck'], cannot_travel")


def test_pickle_finds_the_notebooks_names(shell):
    shell.run("""
        import functools, pathlib, pickle
        class Unmentioned:
            def value(self):
                return read_by_unmentioned
        class Point:
            pass
        def power(exponent, base):
            return base ** exponent
        point, read_by_unmentioned = Point(), 1
        pathlib.Path("kept.pickle").write_bytes(pickle.dumps(Unmentioned()))
    """)
    load = "pickle.loads(pathlib.Path('kept.pickle').read_bytes()).value()"
    assert shell.on_ranks(load) == [1, 1]
    shell.run("read_by_unmentioned = 2")
    assert shell.on_ranks(load) == [2, 2]
    shell.run("""
        %%distributed
        pickled, cube = pickle.dumps(point), functools.partial(power, 3)
    """)
    assert shell.run("type(pickle.loads(pickled)) is Point and cube.func is power").value


def test_keras_settings_hold_in_both_directions(either_keras):
    shell = either_keras
    read = """(
        keras.layers.Dense(1).compute_dtype, keras.backend.image_data_format(),
        keras.backend.epsilon(), tf.config.functions_run_eagerly())"""
    shell.run("""
        keras.mixed_precision.set_global_policy("mixed_float16")
        keras.backend.set_image_data_format("channels_first")
        keras.backend.set_epsilon(0.5)
        tf.config.run_functions_eagerly(True)
    """)
    try:
        assert shell.on_ranks(read) == [("float16", "channels_first", 0.5, True)] * 2
    finally:
        shell.run("""
            %%distributed
            keras.mixed_precision.set_global_policy("float32")
            keras.backend.set_image_data_format("channels_last")
            keras.backend.set_epsilon(1e-7)
            tf.config.run_functions_eagerly(False)
        """)
    usual = ("float32", "channels_last", 1e-7, False)
    assert [shell.run(read).value, *shell.on_ranks(read)] == [usual] * 3


def test_a_functions_source_travels_in_both_directions(shell):
    body = "(value):\n    if value > 0:\n        return value\n    return -value"
    shell.run(f"@tf.function\ndef made_here{body}\ndef fails():\n    return 1 / 0")
    shell.run(f"%%distributed\n@tf.function\ndef made_there{body}")
    assert shell.on_ranks("int(made_here(tf.constant(-2)))") == [2, 2]
    assert shell.run("int(made_there(tf.constant(-3)))").value == 3
    failed = shell.attempt("%%distributed\nfails()")
    assert "return 1 / 0" in failed.out + str(failed.error)
    shell.run("%%distributed\nclass Faulty:\n    def fail(self):\n        return 2 / 0")
    assert "return 2 / 0" in shell.attempt("Faulty().fail()").out
    shell.run("sign = lambda value: 1 if value > 0 else -1")
    assert shell.on_ranks("int(tf.function(sign)(tf.constant(-2)))") == [-1, -1]


def test_a_pipeline_travels_with_its_tables_variables_and_python(either_keras):
    shell = either_keras
    shell.run("""
        words = keras.layers.TextVectorization(vocabulary=["a", "b"])
        scale, offset, unused = tf.Variable(1, dtype="int64"), 100, tf.Variable(1, dtype="int64")
        def texts():
            yield from ["a", "b"]
        def shifted(number):
            return number + offset
        piped = (
            tf.data.Dataset.from_generator(texts, output_signature=tf.TensorSpec((), tf.string))
            .map(lambda text: words(text)[0] * scale + 0 * unused)
            .map(lambda number: tf.numpy_function(shifted, [number], tf.int64))
            .map(lambda number: tf.py_function(shifted, [number], tf.int64))
        )
    """)
    before = shell["piped"]
    assert shell.on_ranks("[int(n) for n in piped]") == [[202, 203]] * 2
    assert shell["piped"] is before
    shell.run("""
        %%distributed
        scale.assign(10)
        seen = [int(n) for n in piped]
        negated = piped.map(lambda number: -number)
    """)
    assert shell["seen"] == [220, 230]
    assert shell.run("scale.assign(2); [int(n) for n in negated]").value == [-204, -206]


def test_a_seeded_shuffle_goes_on_to_its_next_order_wherever_it_is_read(shell):
    def orders(magic):
        read = "[int(n) for n in mixed]"
        shell.run("mixed = tf.data.Dataset.range(9).shuffle(9, seed=1)")
        cells = [
            f"{magic}{read}",
            read,
            f"{magic}mixed = mixed.map(lambda n: -n)\n{read}",
            read,
            f"{magic}mixed = tf.data.Dataset.range(9).shuffle(9, seed=2)\n{read}, {read}",
            read,
            f"mixed = mixed.shuffle(9, seed=3)\n{read}, {read}",
            f"{magic}{read}",
        ]
        return [shell.run(cell).value for cell in cells]

    expected = orders("")
    assert expected[0] != expected[1]
    assert orders("%%distributed\n") == expected


@pytest.mark.full
def test_pipelines_and_tensors_outlive_the_start_of_a_strategy(shell):
    made = "tf.data.Dataset.range(9).shuffle(9, seed=1)"
    expected = shell.run(f"mixed = {made}\n[[int(n) + 1 for n in mixed] for _ in '123']").value
    shell.run(f"mixed, one = {made}, tf.constant(1, 'int64')")
    starts = ("%%distributed --restart", "%%distributed\nstrategy", "")
    cells = [f"{start}\n[int(n + one) for n in mixed]" for start in starts]
    assert [shell.run(cell).value for cell in cells] == expected


def test_a_pipeline_sees_what_was_added_to_its_table(shell):
    shell.run("""
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
        looked_up = tf.data.Dataset.range(2).map(table.lookup)
    """)
    assert shell.on_ranks("[int(n) for n in looked_up]") == [[-1, -1]] * 2
    shell.run("table.insert(np.int64([1]), np.int64([7]))")
    assert shell.on_ranks("[int(n) for n in looked_up]") == [[-1, 7]] * 2


def test_a_pipeline_made_for_each_rank_stays_there(shell):
    outcome = shell.run("""
        %%distributed
        own_rows = tf.data.Dataset.from_generator(lambda: [rank], tf.int32)
    """)
    assert "`own_rows` stays on the workers" in outcome.err
    assert shell.on_ranks("[int(n) for n in own_rows]") == [[0], [1]]


@pytest.mark.soak
def test_a_forked_pool_finds_the_notebooks_functions(shell):
    """Forking a process that has threads can deadlock, so CI does not depend on this."""
    shell.run("import multiprocessing\ndef square(n): return n * n")
    shell.run("""
        %%distributed
        with multiprocessing.get_context("fork").Pool(1) as _pool:
            squares = _pool.map(square, [2, 3])
        del _pool
    """)
    assert shell["squares"] == [4, 9]
