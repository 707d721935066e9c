"""Each kind of training gives what one process gives, or says how it differs."""

import numpy as np
import pytest

from tests.train.on_ray import kinds
from tests.train.on_ray.comparing import assert_same_result


def under_each_keras(names):
    """`make test` takes every other kind, under the Keras versions in turn."""
    return pytest.mark.parametrize(
        ("kind", "either_keras"),
        [
            pytest.param(name, keras, marks=() if position % 4 == quick else pytest.mark.full)
            for position, name in enumerate(names)
            for quick, keras in ((0, "keras2"), (2, "keras3"))
        ],
        indirect=["either_keras"],
    )


@under_each_keras(kinds.DIVIDED)
def test_it_is_divided_with_no_notice(either_keras, kind):
    assert_same_result(either_keras, kinds.DIVIDED[kind])


@under_each_keras(kinds.ALONE)
def test_what_cannot_be_divided_is_caught_and_run_whole(either_keras, kind):
    cell, cause = kinds.ALONE[kind]
    assert_same_result(either_keras, cell, says=cause)


def test_without_the_check_such_a_step_differs_and_the_panel_says_so(shell):
    cell = kinds.ALONE["a layer that reads its neighbour"][0]
    with pytest.raises(AssertionError, match=r"weights\[0\]"):
        assert_same_result(shell, cell, options="--no-check")
    shown = shell.run(f"%%distributed --no-check\n{cell.replace('verbose=0', 'verbose=1')}").out
    assert "Not checked against the whole batch: --no-check" in shown


@pytest.mark.full
@pytest.mark.parametrize("eager", [False, True])
def test_a_step_that_divides_by_the_world_size_is_not_divided_twice(either_keras, eager):
    cell = kinds.own_step("tf.reduce_mean((guess - labels) ** 2) / world_size")
    cell = cell.replace('{"error": loss}', '{"error": loss * world_size}')
    cell = cell.replace('"mse"', f'"mse", run_eagerly={eager}')
    says = [*["it runs eagerly"] * eager, "divides by world_size"]
    try:
        assert_same_result(either_keras, cell, "world_size = 1", says)
    finally:
        either_keras.run("del world_size")


def test_a_tape_loop_over_shard_trains_one_model(either_keras):
    assert_same_result(either_keras, kinds.SHARDED_LOOP, says="averaged over the workers")


def test_a_tape_loop_over_whole_batches_says_that_nothing_was_divided(shell):
    assert_same_result(shell, kinds.LOOP.format("batches"), says="Nothing was divided")


@pytest.mark.full
def test_unseeded_rows_each_get_their_own_noise(either_keras):
    either_keras.run("""
        %%distributed
        noise = keras.layers.Lambda(lambda rows: tf.random.normal(tf.shape(rows)))
        drawn = keras.Sequential([keras.Input((4,)), noise]).predict(x, batch_size=16)
    """)
    assert len(np.unique(either_keras["drawn"], axis=0)) == 64


@pytest.mark.full
def test_a_generator_keeps_its_place_between_cells(either_keras):
    either_keras.run("""
        %%distributed
        import itertools
        stream = ((np.ones((4, 1)), np.full((4, 1), float(n))) for n in itertools.count())
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
        model.compile(keras.optimizers.SGD(0.0), "mae")
    """)
    fit = "%%distributed\nmodel.fit(stream, steps_per_epoch=21).history['loss'][0]"
    # The loss is the batches' mean number. Keras itself reads a few ahead, and drops them.
    assert either_keras.run(fit).value == pytest.approx(10)
    assert 31 <= either_keras.run(fit).value < 45
