"""A pipeline that travels keeps nothing by which it could take another's rows. No Ray."""

import pytest
import tensorflow as tf

from glue_ray_magics.train.keras import pipelines

pytestmark = pytest.mark.no_ray


def rows_of(dataset):
    return list(map(int, dataset))


def arrived(parts):
    return pipelines.rebuild(parts, tf.TensorSpec((), tf.int64))


def test_it_does_not_read_a_cache_that_it_finds_under_its_own_ones_name():
    counts = iter(range(9))

    def count(_):
        return tf.numpy_function(lambda: next(counts), [], tf.int64)

    cached = tf.data.Dataset.range(2).map(count).cache()
    assert rows_of(cached) == [0, 1]
    assert rows_of(arrived(pipelines.portable(cached))) == [2, 3]


def test_an_unseeded_split_stays_the_same_split():
    rows = tf.data.Dataset.range(50).shuffle(50, reshuffle_each_iteration=False)
    wanted, halves = (
        rows_of(rows),
        [pipelines.portable(each) for each in (rows.take(9), rows.skip(9))],
    )
    del rows  # and its seed generator, which another process would not have
    assert [row for half in halves for row in rows_of(arrived(half))] == wanted


@pytest.fixture(autouse=True)
def no_seed():
    tf.random.set_seed(None)


def test_a_seeded_mixture_of_pipelines_is_the_same_mixture():
    parts = [tf.data.Dataset.range(10), tf.data.Dataset.range(10, 20)]
    mixture = tf.data.Dataset.sample_from_datasets(parts, seed=3)
    assert rows_of(arrived(pipelines.portable(mixture))) == rows_of(mixture)
