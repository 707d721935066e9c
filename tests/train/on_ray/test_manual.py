from pathlib import Path

import pytest

from tests.support.manual import snippets


@pytest.mark.soak
def test_the_manuals_snippets_run_in_order(shell):
    for snippet in snippets("docs/training.md"):
        shell.run(snippet)
    assert Path("linear.checkpoint").exists()
    kernel = shell["estimator"].get_model().get_weights()[0]
    assert kernel[:, 0] == pytest.approx([1, -1], abs=0.2)


@pytest.mark.soak
def test_so_do_those_on_training_data(shell):
    for snippet in snippets("docs/training-data.md"):
        shell.run(snippet)
    assert int(shell["model"].optimizer.iterations) == 2 * (20 + 20 + 8)
