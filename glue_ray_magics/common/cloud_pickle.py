"""cloudpickle, wherever this process has it."""

from __future__ import annotations

import importlib
import pickle

try:
    import cloudpickle
except ImportError:  # A cluster's workers may have only Ray's copy.
    cloudpickle = importlib.import_module("ray.cloudpickle")

__all__ = ["UnpicklableError", "cloudpickle"]


class UnpicklableError(pickle.PicklingError):
    """Raised by a pickler that knows what the user can do about the value."""

    def __init__(self, reason: str, advice: str = "", is_routine: bool = False) -> None:
        """A routine value, such as an open file, is not worth a notice when it stays behind."""
        super().__init__(reason)
        self.advice = advice
        self.is_routine = is_routine
