"""Runs code as a plain cell and under `%%distributed`, and compares what each leaves."""

import re
import textwrap

import numpy as np

# Keras 2 counts a model's metrics among its weights.
WEIGHTS = """[
    w.numpy() for w in model.weights
    if hasattr(w, "numpy") and not any(w is v for m in model.metrics for v in m.variables)
]"""
START = "keras.backend.clear_session(); keras.utils.set_random_seed(1); history, extra = {}, {}"
# A change of group, the two lines of a warning from Keras, and a wait on a slow machine.
NOT_NOTICES = re.compile(r"workers restart|UserWarning|^  | s so far\)|finished the cell\.$")


def results(shell):
    history = getattr(shell["history"], "history", shell["history"])
    weights = shell.run(" ".join(WEIGHTS.split())).value
    return {"weights": dict(enumerate(weights)), "history": dict(history), "extra": shell["extra"]}


def assert_close(found, wanted):
    for part, values in wanted.items():
        assert found[part].keys() == values.keys()
        for key, value in values.items():
            if np.asarray(value).dtype.kind in "OSU":
                np.testing.assert_array_equal(found[part][key], value)
            else:
                where = f"{part}[{key!r}]"
                np.testing.assert_allclose(found[part][key], value, 1e-4, 1e-4, err_msg=where)


def assert_same_result(shell, cell, setup="", says=(), options=""):
    """The cell leaves `model`, and may leave `history` and `extra`.

    Only the notices in `says` may appear, so that a fall back to one rank cannot pass for dividing.
    """
    cell, setup = textwrap.dedent(cell), f"{START}\n{textwrap.dedent(setup)}"
    shell.run(setup)
    shell.run(cell)
    wanted = results(shell)
    shell.run(setup)
    outcome = shell.run(f"%%distributed {options}\n{cell}")
    assert_close(results(shell), wanted)
    notices = [line for line in outcome.err.splitlines() if not NOT_NOTICES.search(line)]
    expected = [says] if isinstance(says, str) else says
    assert len(notices) == len(expected), notices
    assert all(words in line for words, line in zip(expected, notices, strict=True)), notices
    first, *others = shell.on_ranks(WEIGHTS, options)
    for weights in others:
        assert all(np.array_equal(a, b) for a, b in zip(first, weights, strict=True))
    return outcome
