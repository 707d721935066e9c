import re
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[3] / "docs" / "training.md"


@pytest.mark.full
def test_the_manuals_snippets_run_in_order(shell):
    for snippet in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        shell.run(snippet)
    assert Path("linear.checkpoint").exists()
    kernel = shell["estimator"].get_model().get_weights()[0]
    assert kernel[:, 0] == pytest.approx([1, -1], abs=0.2)
