"""Takes the README's screenshot from a real run, and one in the dark theme to look at."""

import os
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.support.jupyterlab import open_jupyterlab
from tests.support.notebook import write_notebook

CELLS = [
    """%number_of_workers 2
import numpy as np, tensorflow as tf
x = np.random.rand(20_000, 8).astype("float32")
y = np.sin(3 * x).sum(axis=1)""",
    """%%distributed
model = tf.keras.Sequential([tf.keras.layers.Dense(64, "relu"), tf.keras.layers.Dense(1)])
model.compile("adam", "mse", metrics=["mae"])
history = model.fit(x, y, batch_size=128, epochs=8, validation_split=0.1)""",
    "model.predict(x[:3], verbose=0).ravel(), y[:3]",
]


def main() -> None:
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as folder:
        path = write_notebook(Path(folder, "train.ipynb"), CELLS)
        with open_jupyterlab(path, {}, size=(1100, 720)) as lab:
            for index in range(len(CELLS)):
                lab.run(index)
                prompt = lab.cell(index).locator(".jp-InputPrompt")
                expect(prompt).to_have_text(f"[{index + 1}]:", timeout=120_000)
            os.makedirs(root / "build", exist_ok=True)
            lab.page.screenshot(path=root / "docs/images/jupyterlab.png")
            lab.use_theme("JupyterLab Dark")
            lab.page.screenshot(path=root / "build/jupyterlab-dark.png")


if __name__ == "__main__":
    main()
