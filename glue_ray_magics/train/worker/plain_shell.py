"""Displays and plots on a worker that serves a script, or whose node lacks ipykernel."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from glue_ray_magics.train.core.messages import Cell, JupyterMessage, Shown
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.worker import capture

_REPRESENTATIONS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
}


class PlainShell:
    """A `Shell` that needs no library. It knows the common kinds of output, and no widgets."""

    def __init__(self) -> None:
        os.environ["MPLBACKEND"] = f"module://{__package__}.plot_backend"

    def names(self) -> dict[str, Any]:
        return {"display": display, "get_ipython": refuse_magics}

    @contextlib.contextmanager
    def running(self, cell: Cell) -> Iterator[None]:
        yield
        show()

    def pass_to_widget(self, message: JupyterMessage) -> None:
        """Rank 0 may be on a node that has IPython, and so have made one."""

    def format(self, value: object) -> Shown:
        return Shown({"text/plain": repr(value)})


def refuse_magics() -> NoReturn:
    raise TrainingError(
        "Magics and ! commands do not run on the workers. Move them to an ordinary cell, or use "
        "subprocess.run() here."
    )


def display(*values: Any, **options: object) -> None:
    if options:
        raise TrainingError(
            f"display({next(iter(options))}=...) needs ipykernel on the workers' nodes. Start the "
            "session with `%additional_python_modules ipykernel`."
        )
    for value in values:
        bundle: dict[str, Any] = {"text/plain": repr(value)}
        for kind, method in _REPRESENTATIONS.items():
            content = getattr(value, method)() if hasattr(type(value), method) else None
            if isinstance(content, (str, bytes)):
                bundle[kind] = content
        if hasattr(type(value), "savefig"):
            image = io.BytesIO()
            value.savefig(image, format="png", bbox_inches="tight")
            bundle["image/png"] = image.getvalue()
        if isinstance(bundle.get("image/png"), bytes):
            bundle["image/png"] = base64.b64encode(bundle["image/png"]).decode()
        capture.publish(JupyterMessage("display_data", {"data": bundle}))


def show(*_: Any, **__: Any) -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is not None:
        display(*map(pyplot.figure, pyplot.get_fignums()))
        pyplot.close("all")
