"""How an old-style trainer's datasets are preprocessed and shared out among its workers."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import ray.data
import ray.train
from ray.data.dataset import MaterializedDataset

from glue_ray_magics.legacy import datasets as old_datasets

if TYPE_CHECKING:
    from ray.data import Dataset, Preprocessor


@dataclasses.dataclass
class DatasetConfig:
    """What a trainer does with one of its datasets. None keeps the default."""

    fit: bool | None = None
    split: bool | None = None
    required: bool | None = None
    transform: bool | None = None
    max_object_store_memory_fraction: float | None = None
    global_shuffle: bool | None = None
    randomize_block_order: bool | None = None
    per_epoch_preprocessor: Any = None
    use_stream_api: bool | None = None
    stream_window_size: float | None = None

    @property
    def streams(self) -> bool:
        """Whether the data is computed afresh for each epoch, and not held in memory."""
        fraction = self.max_object_store_memory_fraction
        return bool(self.use_stream_api) or (fraction is not None and fraction >= 0)


class Ingest(ray.train.DataConfig):  # type: ignore[misc]
    """Only "train" is fitted on and split, unless `dataset_config` says otherwise."""

    def __init__(self, dataset_config: Any, names: list[str], *, split_all: bool = False):
        super().__init__()
        self._split_all = split_all
        self._todays = dataset_config if isinstance(dataset_config, ray.train.DataConfig) else None
        self._given = {} if self._todays else dict(dataset_config or {})
        for name, config in self._given.items():
            if not isinstance(config, DatasetConfig):
                raise ValueError(
                    f"dataset_config[{name!r}] must be a DatasetConfig, not {config!r}."
                )
            if config.required and name not in names:
                raise ValueError(f"The required dataset {name!r} is not among {names}.")
        fitted = [name for name in names if self._config(name).fit]
        if len(fitted) > 1:
            raise ValueError(
                f"A preprocessor is fitted on one dataset, but {fitted} have fit=True."
            )

    def _config(self, name: str) -> DatasetConfig:
        is_train = name == "train"
        default = DatasetConfig(is_train, is_train, transform=True, randomize_block_order=True)
        given = self._given.get(name) or (None if is_train else self._given.get("*"))
        changes = {} if given is None else vars(given)
        return dataclasses.replace(default, **{k: v for k, v in changes.items() if v is not None})

    def preprocess(
        self, datasets: dict[str, Any], preprocessor: Preprocessor | None
    ) -> dict[str, Any]:
        datasets = {
            name: old_datasets.with_old_defaults(data, quiet=True)
            for name, data in datasets.items()
        }
        if preprocessor is None:
            return datasets
        for name, data in datasets.items():
            unfitted = preprocessor.fit_status() in ("NOT_FITTED", "PARTIALLY_FITTED")
            if self._config(name).fit and unfitted:
                if not self._config(name).streams:
                    # Fitting and transforming would each read the source again.
                    datasets[name] = data.materialize()
                preprocessor.fit(datasets[name])
        return {
            name: preprocessor.transform(data) if self._config(name).transform else data
            for name, data in datasets.items()
        }

    def configure(
        self, datasets: dict[str, Any], world_size: int, *args: object, **kwargs: object
    ) -> list[dict[str, Any]]:
        if self._todays:
            return list(self._todays.configure(datasets, world_size, *args, **kwargs))
        shares = {name: self._share(name, data, world_size) for name, data in datasets.items()}
        return [{name: Shard(shares[name][rank]) for name in shares} for rank in range(world_size)]

    def _share(self, name: str, data: Dataset, workers: int) -> list[Any]:
        config = self._config(name)
        if self._split_all:
            data = data.materialize()
            rows = data.count()
            if rows < workers:
                raise ValueError(
                    f"Dataset {name!r} has {rows} rows, too few for {workers} workers."
                )
            # Equal shares, as for "train": the last few rows may be left over.
            cuts = [rows // workers * share for share in range(1, workers + 1)]
            return list(data.split_at_indices(cuts)[:workers])
        if config.randomize_block_order and not config.streams:
            data = data.randomize_block_order()
        if not config.streams:
            data = data.materialize()
        if config.per_epoch_preprocessor is not None:
            data = config.per_epoch_preprocessor.transform(data)
        if config.global_shuffle:
            data = data.random_shuffle()
        if not config.split or workers == 1:
            return [data] * workers
        if config.streams or config.global_shuffle or config.per_epoch_preprocessor is not None:
            return list(data.streaming_split(workers, equal=True))
        return list(data.split(workers, equal=True))


class Shard:
    """A worker's data: a Dataset, as in Ray 2.0, that is also Ray 2.4's DatasetIterator."""

    def __init__(self, data: Any) -> None:
        self._given = data

    @functools.cached_property
    def _data(self) -> Any:
        # A dataset arrives without its cached output, and would start an executor for each epoch.
        in_memory = isinstance(self._given, MaterializedDataset)
        return self._given.materialize() if in_memory else self._given

    def iter_batches(
        self, *, batch_format: str | None = "default", **options: Any
    ) -> Iterator[Any]:
        if batch_format in ("default", "native"):
            batch_format = "pandas"
        options.pop("prefetch_blocks", None)
        found: Iterator[Any] = iter(self._data.iter_batches(batch_format=batch_format, **options))
        return found

    def iter_epochs(self, max_epoch: int = -1) -> Iterator[Shard]:
        return itertools.repeat(self) if max_epoch < 0 else itertools.repeat(self, max_epoch)

    def to_torch(self, **options: Any) -> Any:
        return old_datasets.to_torch(self._data, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._data, name)
        if name.startswith(("iter_", "to_tf")):
            return lambda *args, **kwargs: old_datasets.iterate(member, *args, **kwargs)
        return member

    def __repr__(self) -> str:
        return f"Shard({self._given!r})"
