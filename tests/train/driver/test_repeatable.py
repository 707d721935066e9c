import pytest

from glue_ray_magics.train.core import names
from glue_ray_magics.train.driver.repeatable import is_repeatable

pytestmark = pytest.mark.no_ray

SESSION = """
import logging, numpy as np
tracker = logging.getLogger("tracker")
def tell():
    import smtplib
def scaled(x):
    return np.asarray(x) / 255
"""


@pytest.mark.parametrize(
    ("source", "is_safe"),
    [
        ("import tensorflow as tf\nmodel.fit(scaled(x), tf.keras.utils.to_categorical(y))", True),
        ("print(frame.to_numpy())", True),
        ("open('runs', 'a')", False),
        ("np.save('x', x)", False),
        ("frame.to_csv('x')", False),
        ("counter.add.remote()", False),
        ("import requests", False),
        ("tracker.info('begun')", False),
        ("tell()", False),
    ],
)
def test_only_a_cell_that_just_computes_is_safe_to_run_again(source, is_safe):
    namespace = {"__name__": "__main__"}
    exec(SESSION, namespace)
    assert is_repeatable(source, names.analyse(source).usage, namespace) is is_safe
