"""`DatasetPipeline`: a dataset that is gone through several times.

Windows once kept a large dataset from filling memory. Today every dataset streams, so an epoch
is one window.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from glue_ray_magics.legacy import datasets
from glue_ray_magics.legacy.ingest import Shard

if TYPE_CHECKING:
    from ray.data import Dataset

_TRANSFORMS = {
    name: name.removesuffix("_each_window")
    for name in (
        *("map", "map_batches", "flat_map", "filter"),
        *("add_column", "drop_columns", "select_columns"),
        *("random_shuffle_each_window", "repartition_each_window", "sort_each_window"),
        "randomize_block_order_each_window",
    )
}
_ITERATORS = ("iter_rows", "iter_batches", "iter_tf_batches", "iter_torch_batches")
_WRITERS = ("write_csv", "write_json", "write_parquet", "write_tfrecords")


class DatasetPipeline:
    """What `Dataset.window` and `Dataset.repeat` return to an old program."""

    def __init__(self, dataset: Dataset, epochs: int | None) -> None:
        """`dataset` is computed afresh in each epoch. None for `epochs` means without end."""
        self._dataset = dataset
        self._epochs = epochs

    def repeat(self, times: int | None = None) -> DatasetPipeline:
        if times is not None and times < 1:
            raise ValueError(f"`times` must be at least 1, not {times}.")
        return DatasetPipeline(self._dataset, times * self._finite("repeat") if times else None)

    def foreach_window(self, fn: Callable[[Any], Any]) -> DatasetPipeline:
        return DatasetPipeline(fn(self._dataset), self._epochs)

    def iter_datasets(self) -> Iterator[Any]:
        return itertools.islice(itertools.repeat(self._dataset), self._epochs)

    def iter_epochs(self, max_epoch: int = -1) -> Iterator[DatasetPipeline]:
        epochs = itertools.islice(self.iter_datasets(), max_epoch if max_epoch > 0 else None)
        return (DatasetPipeline(dataset, 1) for dataset in epochs)

    def split(self, n: int, *, equal: bool = False, **_: object) -> list[DatasetPipeline]:
        """Shares for `n` consumers, which must all read at the same time."""
        shares = self._dataset.streaming_split(n, equal=equal)
        return [DatasetPipeline(share, self._epochs) for share in shares]

    def schema(self) -> Any:
        return self._dataset.schema()

    def count(self) -> int:
        return sum(self._dataset.count() for _ in range(self._finite("count")))

    def take(self, limit: int = 20) -> list[Any]:
        return list(itertools.islice(self.iter_rows(), limit))

    def take_all(self) -> list[Any]:
        self._finite("take all of")
        return list(self.iter_rows())

    def show(self, limit: int = 20) -> None:
        for row in self.take(limit):
            print(row)

    def to_tf(self, *args: object, **kwargs: object) -> Any:
        return Shard(self._dataset).to_tf(*args, **kwargs).repeat(self._epochs)

    def to_torch(self, **options: Any) -> Any:
        return datasets.to_torch(self, **options)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def transform(*args: object, **kwargs: object) -> DatasetPipeline:
            if name == "map_batches":
                # Only old programs have pipelines, so this default is not in doubt.
                kwargs.setdefault("batch_format", "native")
            return self.foreach_window(
                lambda data: getattr(data, _TRANSFORMS[name])(*args, **kwargs)
            )

        def iterate(**kwargs: object) -> Iterator[Any]:
            for dataset in self.iter_datasets():
                yield from getattr(Shard(dataset), name)(**kwargs)

        def write(*args: object, **kwargs: object) -> None:
            for _ in range(self._finite("write")):
                getattr(self._dataset, name)(*args, **kwargs)

        for names, method in ((_TRANSFORMS, transform), (_ITERATORS, iterate), (_WRITERS, write)):
            if name in names:
                return method
        raise AttributeError(
            f"DatasetPipeline.{name} is not provided. Use the Dataset itself, which now streams."
        )

    def _finite(self, action: str) -> int:
        if self._epochs is None:
            raise ValueError(f"Cannot {action} a pipeline that has no end. Use repeat(times).")
        return self._epochs

    def __repr__(self) -> str:
        return f"DatasetPipeline(epochs={self._epochs or 'endless'})"


def window(
    self: Dataset, *, blocks_per_window: int = 10, bytes_per_window: int | None = None
) -> DatasetPipeline:
    return DatasetPipeline(datasets.with_old_defaults(self), 1)


def repeat(self: Dataset, times: int | None = None) -> DatasetPipeline:
    return window(self).repeat(times)
