"""What earlier cells set up for the whole process holds on the workers, and the reverse."""

import pytest

from glue_ray_magics.common import seeding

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


@pytest.fixture
def unseeded(shell):
    shell.run("import random\nrandom.seed()\nnp.random.seed()")
    return shell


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


def test_unseeded_ranks_draw_alike_unless_the_cell_reads_rank(unseeded):
    shell = unseeded
    shell.run("%%distributed\nalike = random.random(), np.random.rand()")
    first, second = shell.on_ranks("alike")
    assert first == second
    shell.run("%%distributed\nnp.random.seed(rank)")
    first, second = shell.on_ranks("(random.random(), np.random.rand())")
    assert first[0] != second[0]
    assert [first[1], second[1]] == pytest.approx([0.5488135, 0.4170220])
    assert not seeding.is_seeded("numpy.random")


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
