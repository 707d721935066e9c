"""Runs PyTorch code as a plain cell and under `%%distributed`, and compares what each leaves."""

import re
import textwrap

import numpy as np

from tests.train.on_ray.comparing import NOT_NOTICES

STATE = "{n: v.to_dense().double().numpy().copy() for n, v in model.state_dict().items()}"
START = "torch.manual_seed(1); history = {}"


def state(shell):
    history = {f"history[{name!r}]": np.array(each) for name, each in shell["history"].items()}
    return shell.run(STATE).value, history


def gap(found, wanted):
    assert found.keys() == wanted.keys()
    gaps = [
        np.max(np.abs(found[name] - each) / np.maximum(1, np.abs(each)), initial=0)
        if found[name].shape == each.shape
        else np.inf
        for name, each in wanted.items()
    ]
    return float(np.max(gaps, initial=0))


def notices(outcome):
    return [line for line in outcome.err.splitlines() if not re.search(NOT_NOTICES, line)]


def both_ways(shell, cell, setup="", options=""):
    """The largest gap in `model` and in `history`, and the distributed cell's notices."""
    cell, setup = textwrap.dedent(cell), f"{START}\n{textwrap.dedent(setup)}"
    shell.run(setup)
    shell.run(cell)
    wanted = state(shell)
    shell.run(setup)
    outcome = shell.run(f"%%distributed {options}\n{cell}")
    return *map(gap, state(shell), wanted), notices(outcome)


def assert_says(found, says):
    assert len(found) == len(says), found
    assert all(words in line for words, line in zip(says, found, strict=True)), found


def assert_same_result(shell, cell, setup="", says=(), options=""):
    weights, history, said = both_ways(shell, cell, setup, options)
    assert_says(said, says)
    assert weights < 1e-4
    assert history < 1e-4
    first, *others = shell.on_ranks(STATE, options)
    assert [gap(each, first) for each in others] == [0] * len(others)
