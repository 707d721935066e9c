"""The small magics that run on the session."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from IPython.display import display

from glue_ray_magics.cluster.kernel.output.worker_output import WorkerOutput
from glue_ray_magics.cluster.kernel.stacks import describe_busy_workers
from glue_ray_magics.link.errors import SettingError


def register(shell: Any, worker_output: WorkerOutput, notebook_magics: Iterable[str]) -> None:
    def stacks(line: str) -> None:
        """Show the line that each busy worker is on."""
        print(describe_busy_workers(worker_output))

    def matplot(line: str) -> None:
        """Show a matplotlib figure: `%matplot plt`."""
        import matplotlib.pyplot as pyplot

        target = shell.ev(line) if line.strip() else pyplot
        figure = pyplot.gcf() if target is pyplot else getattr(target, "figure", None) or target
        if not hasattr(figure, "savefig"):
            raise SettingError(f"%matplot takes pyplot, a figure or axes, and {line} is none.")
        display(figure)
        # An open figure would be shown again when the cell ends.
        pyplot.close(figure)

    def plotly(line: str) -> None:
        """Show a plotly figure: `%plotly fig`."""
        figure = shell.ev(line) if line.strip() else None
        if not hasattr(figure, "to_plotly_json"):
            raise SettingError("%plotly takes a plotly figure, as in `%plotly fig`.")
        display(figure)

    for magic in (stacks, matplot, plotly):
        shell.register_magic_function(magic, "line", magic.__name__)
    for name in notebook_magics:
        kind = "cell" if name.startswith("%%") else "line"
        shell.register_magic_function(_refusal(name), kind, name.lstrip("%"))


def _refusal(name: str) -> Callable[..., None]:
    """Stands in for a magic of the notebook kernel's, which also makes it complete."""

    def refuse(line: str, cell: str | None = None) -> None:
        raise SettingError(
            f"{name} runs in the notebook's own kernel, so it cannot be inside a block, a function "
            "or another cell magic. Put it on an unindented line of an ordinary cell."
        )

    return refuse
