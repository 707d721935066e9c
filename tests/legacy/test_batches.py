import functools

import numpy as np
import pandas as pd
import pytest

from glue_ray_magics.legacy import batches
from glue_ray_magics.legacy.frame_functions import expects_dataframe

pytestmark = pytest.mark.no_ray


def annotated(batch: pd.DataFrame):
    return batch


def annotated_in_quotes(batch: "pd.DataFrame"):
    return batch


def uses_a_frame_method_later(df, factor=2):
    df["b"] = df["a"] * factor
    return df.dropna()


def closes_over_its_batch(df):
    return [df[name] for name in df.columns]


class Actor:
    def __call__(self, df):
        return df.iloc[:1]


def converts_first(batch):
    batch = pd.DataFrame(batch)
    return batch.dropna()


def takes_both(batch):
    return batch.dropna() if isinstance(batch, pd.DataFrame) else batch


def other_argument_is_a_frame(batch, lookup):
    return {"a": lookup.loc[batch["a"]]}


@pytest.mark.parametrize(
    "function",
    [
        annotated,
        annotated_in_quotes,
        functools.partial(annotated),
        uses_a_frame_method_later,
        closes_over_its_batch,
        Actor,
        Actor().__call__,
        lambda df: df.drop("target", axis=1),
        lambda df: df.values.sum(),
        lambda df: df["text"].str.lower(),
    ],
)
def test_functions_that_need_a_dataframe(function):
    assert expects_dataframe(function)


@pytest.mark.parametrize(
    "function",
    [
        converts_first,
        takes_both,
        other_argument_is_a_frame,
        lambda batch: batch,
        lambda batch: {name: column.mean() for name, column in batch.items()},
        lambda batch: {"a": batch["a"].astype(float), "b": batch.pop("b")},
        lambda batch: {"sum": sum(batch.values())},
        lambda batch: {"sum": np.add(*batch.values())},
        lambda: None,
        dict,
        len,
        None,
    ],
)
def test_functions_that_todays_batches_suit(function):
    assert not expects_dataframe(function)


def test_vectors_survive_both_conversions():
    arrays = {"x": np.arange(6.0).reshape(3, 2), "y": np.array([1, 2, 3])}
    back = batches.to_numpy(batches.to_pandas(arrays))
    assert {name: array.tolist() for name, array in back.items()} == {
        "x": [[0, 1], [2, 3], [4, 5]],
        "y": [1, 2, 3],
    }
    assert batches.to_numpy(batches.to_pandas(arrays["x"])).shape == (3, 2)


def test_ragged_rows_stay_apart():
    column = batches.to_numpy(pd.DataFrame({"x": [np.zeros(1), np.zeros(2)]}))["x"]
    assert [len(cell) for cell in column] == [1, 2]


def test_arrow_columns_become_numpy_with_nan_for_null():
    frame = pd.DataFrame({"a": pd.array([1, None], dtype="int64[pyarrow]")}, index=[7, 9])
    plain = batches.plain_frame(frame)
    assert plain["a"].dtype == np.float64
    assert plain["a"].fillna(-1).to_dict() == {7: 1, 9: -1}
