"""The values that the fixtures hold. The recorder stores them, and the tests compare with them."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

COMMIT = "9429ca3bcc5a6baafa05f23186d1de030c4e1fae"
RECORDED = Path(__file__).with_name("recorded")

# With another Python at the far end, a value that holds bytecode is refused.
FAR_END = {"Python": "3.9", "pandas": "1.5.3", "pyarrow": "10.0.1"}

INPUTS = np.linspace(-1, 1, 24, dtype="float32").reshape(8, 3)
LABELS = INPUTS @ np.array([[2.0], [-1.0], [0.5]], "float32")
WORDS = np.array([["pear"], ["fig"], ["unheard of"]], object)


def trainer_arguments():
    # Nested, so that they go to the workers by value.
    inputs, labels = INPUTS, LABELS

    def model_creator(config):
        import tensorflow as tf

        layers = tf.keras.layers
        given = tf.keras.Input((3,))
        model = tf.keras.Model(given, layers.Dense(1)(layers.Dense(4, activation="tanh")(given)))
        model.compile(tf.keras.optimizers.Adam(0.05), "mse")
        return model

    def data_creator(config):
        return (inputs, labels), (inputs, labels)

    return model_creator, data_creator, {"batch_size": 4, "fit_config": {"shuffle": False}}


def estimator_for(keras, **options):
    """An estimator of the trainer's model. It reads the same file, and needs no workers to."""
    # Imported late, as the recorder chooses the package after it has imported this module.
    from glue_ray_magics.train import TFEstimator

    given = keras.Input((3,))
    hidden = keras.layers.Dense(4, activation="tanh")(given)
    return TFEstimator(
        model=keras.Model(given, keras.layers.Dense(1)(hidden)),
        optimizer=keras.optimizers.Adam(0.5),
        loss="mse",
        feature_columns=["a", "b", "c"],
        label_column="y",
        **options,
    )


def versions_of(keras):
    """A model travels as pickled objects only between two sides that agree on these."""
    release = ".".join(keras.__version__.split(".")[:2])
    return f"Python {sys.version_info.major}.{sys.version_info.minor} with Keras {release}"


def arrays():
    return {
        "small": np.arange(6, dtype="int16").reshape(2, 3),
        "by_column": np.asfortranarray(INPUTS),
        "table": pa.table({"n": [1, None, 3], "word": ["a", "b", None]}),
        "column": pa.array([1.5, None]),
    }


def pandas_objects():
    """One of each kind that travels in its own way between two releases of pandas."""
    days = pd.date_range("2024-03-01", periods=3, freq="D")
    frame = pd.DataFrame(
        {
            "number": [1.5, 2.5, np.nan],
            "nullable": pd.array([1, None, 3], "Int64"),
            "text": pd.array(["a", None, "c"], "string"),
            "kind": pd.Categorical(["x", "y", "x"], ordered=True),
            "zoned": days.tz_localize("Europe/Paris"),
            "period": days.to_period("D"),
            "interval": pd.interval_range(0, 3),
            "sparse": pd.arrays.SparseArray([0, 0, 7]),
            "arrow": pd.array([1, 2, None], pd.ArrowDtype(pa.int32())),
        }
    )
    return {
        "frame": frame,
        "by_day": pd.Series([1, 2, 3], days, name="count"),
        "by_pair": pd.Series([1, 2], pd.MultiIndex.from_tuples([("a", 1), ("b", 2)])),
        "bare": pd.Series([1.5, 2.5]).array,
        "scalars": [
            pd.Timestamp("2024-03-01 12:00", tz="Asia/Tokyo"),
            pd.Timedelta(seconds=90),
            pd.Period("2024-03-01", "D"),
        ],
    }
