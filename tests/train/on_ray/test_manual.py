from pathlib import Path

import pytest

from tests.support.manual import snippets


@pytest.mark.full
def test_the_manuals_snippets_run_in_order(shell):
    for snippet in snippets("docs/training.md"):
        shell.run(snippet)
    assert Path("linear.checkpoint").exists()
    kernel = shell["estimator"].get_model().get_weights()[0]
    assert kernel[:, 0] == pytest.approx([1, -1], abs=0.2)
