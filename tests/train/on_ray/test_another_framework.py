"""The group runs a library that it has never heard of, given only its `Framework`."""

import numpy as np
import pytest

from glue_ray_magics.train.driver.placement import Shape
from glue_ray_magics.train.driver.runner import Runner
from glue_ray_magics.train.errors import WorkerDiedError
from tests.train.lines import Line
from tests.train.lines_framework import LinesFramework

X = np.random.default_rng(0).normal(size=(33, 3))
Y = X @ [1, -2, 3]
DIES_IN_THE_FOURTH_EPOCH = """
import os
line.fit(x, y, 9, lambda epoch: rank == 1 and epoch == 3 and os._exit(1))
"""


def after(epochs):
    line = Line(3)
    line.fit(X, Y, epochs)
    return pytest.approx(line.weights)


def test_it_trains_survives_a_death_and_comes_back(cluster):
    names, two = {"x": X, "y": Y}, Shape(workers=2)
    runner = Runner(names, frameworks=[LinesFramework()])
    try:
        assert runner.run("lines_started", two) is None
        first = "from tests.train.lines import Line\nline = Line(3)\nline.fit(x, y, 2)\n"
        assert runner.run(first + "lines_started", two) is True
        line = names["line"]
        assert line.weights == after(2)

        with pytest.raises(WorkerDiedError):
            runner.run(DIES_IN_THE_FOURTH_EPOCH, two)
        assert line.weights == after(5)

        runner.run("line.fit(x, y, 1)", two)
        assert names["line"] is line
        assert line.weights == after(6)
        loaded = runner.run("import sys\n{'tensorflow', 'keras'} & sys.modules.keys()", two)
        assert not loaded
    finally:
        runner.stop()
