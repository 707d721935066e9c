import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def snippets(page, language="python"):
    """The code blocks in that language on a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
