"""Matplotlib's back end under `PlainShell`: `plt.show()` sends the figures to the session."""

from matplotlib.backends.backend_agg import FigureCanvasAgg as FigureCanvas

from glue_ray_magics.train.worker.plain_shell import show

__all__ = ["FigureCanvas", "show"]
