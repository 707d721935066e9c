"""Ray Data's old preprocessors."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pandas as pd
from ray.data.preprocessor import Preprocessor

from glue_ray_magics.legacy import batches, notice, ray_private

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
    from ray.data import Dataset

    from glue_ray_magics.legacy.batches import Batch

logger = logging.getLogger(__name__)


@ray_private.make_unfittable
class Concatenator(Preprocessor):  # type: ignore[misc]
    """Joins columns into one of vectors, in the dataset's order: all, unless told otherwise."""

    def __init__(
        self,
        output_column_name: str = "concat_out",
        include: str | list[str] | None = None,
        exclude: str | list[str] | None = None,
        dtype: DTypeLike | None = None,
        raise_if_missing: bool = False,
    ) -> None:
        super().__init__()
        self.output_column_name = output_column_name
        self.include = [include] if isinstance(include, str) else include
        self.exclude = [exclude] if isinstance(exclude, str) else exclude or []
        self.dtype = dtype
        self.raise_if_missing = raise_if_missing

    def _transform_pandas(self, frame: pd.DataFrame) -> pd.DataFrame:
        self._check_present("include", frame)
        self._check_present("exclude", frame)
        wanted = set(self.include or frame.columns) - set(self.exclude)
        joined = [name for name in frame.columns if name in wanted]
        vectors = batches.plain_frame(frame[joined]).to_numpy(dtype=self.dtype)
        rest = frame.drop(columns=joined)
        rest[self.output_column_name] = pd.Series(list(vectors), index=frame.index, dtype=object)
        return rest

    def _check_present(self, argument: str, frame: pd.DataFrame) -> None:
        missing = [name for name in getattr(self, argument) or () if name not in frame.columns]
        message = f"Concatenator's `{argument}` names columns that the data lacks: {missing}"
        if missing and self.raise_if_missing:
            raise ValueError(message)
        # The label that is excluded for training is usually absent for prediction.
        if missing and argument == "include":
            logger.warning(message)

    def __repr__(self) -> str:
        shown = ("output_column_name", "include", "exclude", "dtype", "raise_if_missing")
        given = (f"{name}={getattr(self, name)!r}" for name in shown if getattr(self, name))
        return f"Concatenator({', '.join(given)})"


@ray_private.make_unfittable
class BatchMapper(Preprocessor):  # type: ignore[misc]
    """Applies a function to each batch."""

    def __init__(
        self,
        fn: Callable[[Any], Any],
        batch_format: str | None = "pandas",
        batch_size: int | str | None = "default",
    ) -> None:
        if batch_format not in ("pandas", "numpy", None):
            raise ValueError(
                f"BatchMapper takes 'pandas' or 'numpy' batches, not {batch_format!r}."
            )
        super().__init__()
        self.fn = fn
        self.batch_format = batch_format or "pandas"
        self.batch_size = batch_size

    def transform(
        self, ds: Dataset, *, batch_size: int | None = None, **options: object
    ) -> Dataset:
        own_size = batches.OLD_DEFAULT_SIZE if self.batch_size == "default" else self.batch_size
        return ds.map_batches(
            self.transform_batch,
            batch_format=self.batch_format,
            batch_size=batch_size or own_size,
            zero_copy_batch=False,
            **{name: value for name, value in options.items() if value is not None},
        )

    def transform_batch(self, data: Batch) -> Batch:
        convert = batches.to_pandas if self.batch_format == "pandas" else batches.to_numpy
        return self.fn(convert(data))

    # Chain asks its first member which of the two it has.
    _transform_pandas = transform_batch

    def __repr__(self) -> str:
        return f"BatchMapper(fn={getattr(self.fn, '__name__', self.fn)})"


def new_concatenator(
    original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any
) -> Preprocessor:
    names_no_columns = "columns" not in kwargs and (not args or isinstance(args[0], str))
    # Unpickling calls __new__ with no arguments, as does a bare `Concatenator()`.
    if cls.__module__.startswith("ray.") and names_no_columns and (args or kwargs):
        notice.note_use("Concatenator(include=, exclude=)")
        return Concatenator(*args, **kwargs)
    return original(cls)


def init_concatenator(
    original: Callable[..., None], self: Any, /, *args: object, **kwargs: object
) -> None:
    """A bare `Concatenator()` joined every column; only here does it differ from unpickling."""
    if args or kwargs or not type(self).__module__.startswith("ray."):
        original(self, *args, **kwargs)
        return
    notice.note_use("Concatenator()")
    self.__class__ = Concatenator
    Concatenator.__init__(self)


def fit(
    original: Callable[..., Any], self: Preprocessor, /, *args: object, **kwargs: object
) -> Preprocessor:
    # Preprocessor had no __init__, so subclasses of that time do not call it.
    if ray_private.lacks_base_state(self):
        Preprocessor.__init__(self)
    if "dataset" in kwargs:
        notice.note_use("Preprocessor.fit(dataset=)")
        args = (kwargs.pop("dataset"), *args)
    return original(self, *args, **kwargs)
