"""Arrays and pandas objects, between today's notebook and a kept session of the release."""

import numpy as np
import pandas as pd
import pytest

from tests.released import examples
from tests.released.transfers import our_modules_in, pull_recorded, pushed_bytes

VALUES = examples.RECORDED / "values"


def test_arrays_arrive():
    pulled, expected = pull_recorded(VALUES / "arrays"), examples.arrays()
    for name in ("small", "by_column"):
        np.testing.assert_array_equal(pulled[name], expected[name], strict=True)
    assert pulled["by_column"].flags.f_contiguous
    assert pulled["table"].equals(expected["table"])
    assert pulled["column"].equals(expected["column"])


def test_pandas_objects_arrive():
    pulled, expected = pull_recorded(VALUES / "pandas"), examples.pandas_objects()
    pd.testing.assert_frame_equal(pulled["frame"], expected["frame"])
    pd.testing.assert_series_equal(pulled["by_day"], expected["by_day"])
    pd.testing.assert_series_equal(pulled["by_pair"], expected["by_pair"])
    pd.testing.assert_extension_array_equal(pulled["bare"], expected["bare"])
    assert pulled["scalars"] == expected["scalars"]


@pytest.mark.parametrize(
    ("name", "values"), [("arrays", examples.arrays), ("pandas", examples.pandas_objects)]
)
def test_a_push_names_the_modules_that_a_released_session_has(name, values):
    released = (VALUES / f"{name}.chunk").read_bytes()
    assert our_modules_in(pushed_bytes(values())) == our_modules_in(released)
