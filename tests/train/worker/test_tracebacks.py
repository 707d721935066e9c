"""What is shown of an exception: the user's lines, and each cause once."""

import re

import pytest

from glue_ray_magics.train.core.packing import remember_source
from glue_ray_magics.train.worker.tracebacks import describe

pytestmark = pytest.mark.no_ray


def shown_of(source):
    filename = f"<cell {hash(source)}>"
    remember_source(filename, source.splitlines(keepends=True))
    try:
        exec(compile(source, filename, "exec"), {})
    except Exception as error:
        failure = describe(error.with_traceback(error.__traceback__.tb_next), [], is_echo=False)
    return failure.own_lines + failure.message, failure


def test_an_error_in_the_cell_itself_leaves_nothing_out():
    shown, failure = shown_of("def f():\n    1 / 0\nf()")
    assert re.findall(r"line \d", shown) == ["line 3", "line 2"]
    assert not failure.is_shortened


def test_a_librarys_frames_are_only_in_the_trace():
    shown, failure = shown_of("import json\njson.loads('{')")
    assert shown.count("File") == shown.count("Expecting") == 1
    assert failure.is_shortened
    assert "decoder.py" in failure.trace


@pytest.mark.parametrize("words", ["'outer'", "f'outer {error}'"])
def test_an_earlier_error_is_told_once(words):
    shown, _ = shown_of(
        f"try:\n    int('x')\nexcept ValueError as error:\n    raise OSError({words}) from error"
    )
    assert re.findall(r"line \d", shown) == ["line 2", "line 4"]
    assert shown.count("invalid literal") == 1


def test_a_stack_that_tensorflow_quotes_is_cut_down_to_the_users_lines():
    shown, failure = shown_of(
        "import numpy as np\nfrom tensorflow import keras\n"
        "model = keras.Sequential([keras.layers.Dense(2, 'softmax')])\n"
        "model.compile('sgd', 'sparse_categorical_crossentropy')\n"
        "model.fit(np.ones((4, 3)), np.full(4, 7), verbose=0)"
    )
    assert shown.count("label value of 7") == 1
    assert "site-packages" not in shown
    assert "site-packages" in failure.trace
