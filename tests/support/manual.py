import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def snippets(page):
    """The Python cells on a page of the manual."""
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
