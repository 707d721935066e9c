"""Takes the README's screenshot from a real run, and one in the dark theme to look at."""

import os
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.support.jupyterlab import open_jupyterlab
from tests.support.manual import ROOT, snippets
from tests.support.notebook import write_notebook


def main() -> None:
    cells = [cell.strip() for cell in snippets("README.md")]
    with tempfile.TemporaryDirectory() as folder:
        path = write_notebook(Path(folder, "train.ipynb"), cells)
        with open_jupyterlab(path, {}, size=(1100, 720)) as lab:
            for index in range(len(cells)):
                lab.run(index)
                prompt = lab.cell(index).locator(".jp-InputPrompt")
                expect(prompt).to_have_text(f"[{index + 1}]:", timeout=120_000)
            os.makedirs(ROOT / "build", exist_ok=True)
            lab.page.screenshot(path=ROOT / "docs/images/jupyterlab.png")
            lab.use_theme("JupyterLab Dark")
            lab.page.screenshot(path=ROOT / "build/jupyterlab-dark.png")


if __name__ == "__main__":
    main()
