import collections
import datetime
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from glue_ray_magics.train.core.plain_values import NotPlainError, decode, encode

pytestmark = pytest.mark.no_ray

KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.datetimes()
ARRAYS = arrays.arrays(
    st.sampled_from(["f2", "f4", "i8", "u1", "?"]), arrays.array_shapes(min_dims=0)
)
VALUES = st.recursive(
    KEYS | st.floats() | ARRAYS | st.sets(KEYS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


def stored_and_read(value):
    found, file = [], io.BytesIO()
    text = json.dumps(encode(value, found))
    np.savez(file, *found)
    file.seek(0)
    with np.load(file, allow_pickle=False) as archive:
        return decode(json.loads(text), list(archive.values()))


@given(VALUES)
def test_a_value_comes_back_from_json_and_arrays(value):
    found = stored_and_read(value)
    assert type(found) is type(value)
    np.testing.assert_equal(found, value)


@pytest.mark.parametrize(
    "value",
    [
        collections.defaultdict(list, loss=[1.0]),
        collections.deque([1, 2], maxlen=3),
        collections.Counter("aab"),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        np.float32(0.1),
        np.array([[b"a", b"bc"]], object),
        np.less,
    ],
)
def test_the_kinds_that_callbacks_keep_come_back_as_they_were(value):
    assert repr(stored_and_read(value)) == repr(value)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_a_generator_goes_on_with_the_same_numbers(make):
    generator = make(1)
    generator.normal()
    assert stored_and_read(generator).normal() == generator.normal()


@pytest.mark.parametrize("value", [print, [object()], collections.defaultdict(lambda: 1)])
def test_code_is_refused(value):
    with pytest.raises(NotPlainError):
        encode(value, [])
