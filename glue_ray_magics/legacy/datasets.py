"""Ray Data's removed methods and arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import ray.data
from ray.data.dataset import MaterializedDataset

from glue_ray_magics.legacy import batches, notice, ray_private
from glue_ray_magics.legacy.frame_functions import expects_dataframe

if TYPE_CHECKING:
    import torch
    from ray.data import Dataset


def with_old_defaults(dataset: Dataset, *, quiet: bool = False) -> Dataset:
    """A copy whose rows keep their order, and whose DataFrames have NumPy's types."""
    dataset = ray_private.with_own_context(dataset)
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_arrow_backed_pandas_conversion = False
    if quiet:
        dataset.context.enable_progress_bars = False
    return dataset


def map_batches(
    original: Callable[..., Any], self: Dataset, /, fn: object, **kwargs: object
) -> Dataset:
    _translate_compute(fn, kwargs)
    if kwargs.get("batch_size") == "default":
        notice.note_use('map_batches(batch_size="default")')
        kwargs["batch_size"] = batches.OLD_DEFAULT_SIZE
    batch_format = kwargs.get("batch_format", "default")
    if batch_format == "native" or (batch_format == "default" and expects_dataframe(fn)):
        notice.note_use("map_batches with DataFrames by default")
        kwargs["batch_format"] = "pandas"
        # Functions of that time change their batch in place.
        kwargs.setdefault("zero_copy_batch", False)
        self = with_old_defaults(self)
    return original(self, fn, **kwargs)


def map_rows(
    original: Callable[..., Any], self: Dataset, /, *args: object, **kwargs: object
) -> Dataset:
    _translate_compute(args[0] if args else kwargs.get("fn"), kwargs)
    return original(self, *args, **kwargs)


def _translate_compute(fn: object, kwargs: dict[str, Any]) -> None:
    compute = kwargs.get("compute")
    if isinstance(compute, str) and compute in ("actors", "tasks"):
        notice.note_use(f'compute="{compute}"')
        pooled = compute == "actors" and isinstance(fn, type)
        kwargs["compute"] = ray.data.ActorPoolStrategy() if pooled else None
    elif getattr(compute, "sized_by_position", False) and not isinstance(fn, type):
        # Today only a class may run on actors. A function keeps no state, so tasks do the same.
        kwargs["compute"] = None


def init_actor_pool(
    original: Callable[..., None],
    self: ray.data.ActorPoolStrategy,
    /,
    *args: object,
    **kwargs: object,
) -> None:
    if args:
        notice.note_use("ActorPoolStrategy(min_size, max_size)")
        kwargs.update(zip(("min_size", "max_size", "max_tasks_in_flight_per_actor"), args))
        self.sized_by_position = True
    original(self, **kwargs)


def iterate(original: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    if kwargs.pop("prefetch_blocks", None) is not None:
        notice.note_use("prefetch_blocks=")
    if kwargs.get("batch_format") == "native":
        notice.note_use('batch_format="native"')
        kwargs["batch_format"] = "pandas"
    return original(*args, **kwargs)


def num_blocks(original: Callable[..., int], self: Dataset, /) -> int:
    try:
        return original(self)
    except NotImplementedError:
        notice.note_use("Dataset.num_blocks")
        return int(self.materialize().num_blocks())


def fully_executed(self: Dataset) -> Dataset:
    return self.materialize()


def is_fully_executed(self: Dataset) -> bool:
    return isinstance(self, MaterializedDataset)


def lazy(self: Dataset) -> Dataset:
    return self


def get_internal_block_refs(self: Dataset) -> list[Any]:
    return [ref for bundle in self.iter_internal_ref_bundles() for ref in bundle.block_refs]


def dataset_format(self: Dataset) -> str:
    import pyarrow

    return "arrow" if isinstance(self.schema().base_schema, pyarrow.Schema) else "pandas"


def range_table(n: int, *, parallelism: int = -1) -> Dataset:
    blocks = None if parallelism < 1 else parallelism
    return ray.data.range(n, override_num_blocks=blocks).map_batches(_as_value_column)


def _as_value_column(batch: dict[str, Any]) -> dict[str, Any]:
    return {"value": batch["id"]}


def read_parquet_bulk(paths: str | list[str], **options: object) -> Dataset:
    return ray.data.read_parquet(paths, **options)


def set_progress_bars(enabled: bool) -> bool:
    context = ray.data.DataContext.get_current()
    before, context.enable_progress_bars = context.enable_progress_bars, enabled
    return bool(before)


def to_torch(
    self: Dataset,
    *,
    label_column: str | None = None,
    feature_columns: Any = None,
    label_column_dtype: torch.dtype | None = None,
    feature_column_dtypes: Any = None,
    batch_size: int = 1,
    unsqueeze_label_tensor: bool = True,
    unsqueeze_feature_tensors: bool = True,
    **options: object,
) -> torch.utils.data.IterableDataset:
    """An IterableDataset of (features, label). Features: a tensor, or a list or dict of them."""
    import torch

    def tensor(
        batch: dict[str, Any], names: list[str], dtype: torch.dtype | None, unsqueeze: bool
    ) -> torch.Tensor:
        parts = [torch.tensor(batch[name], dtype=dtype) for name in names]
        return torch.cat([p.unsqueeze(1) for p in parts] if unsqueeze else parts, int(unsqueeze))

    def features(batch: dict[str, Any]) -> Any:
        join = functools.partial(tensor, batch, unsqueeze=unsqueeze_feature_tensors)
        groups, dtypes = feature_columns or list(batch), feature_column_dtypes
        if isinstance(groups, dict):
            by_name = dtypes if isinstance(dtypes, dict) else dict.fromkeys(groups, dtypes)
            return {key: join(names, by_name[key]) for key, names in groups.items()}
        if isinstance(groups[0], str):
            return join(groups, dtypes)
        return list(
            map(join, groups, dtypes if isinstance(dtypes, list) else [dtypes] * len(groups))
        )

    class Batches(torch.utils.data.IterableDataset):  # type: ignore[misc]
        """Defined here, since its base needs PyTorch."""

        def __iter__(_) -> Iterator[tuple[Any, Any]]:
            source = iterate(
                self.iter_batches, batch_size=batch_size, batch_format="numpy", **options
            )
            for batch in map(batches.to_numpy, source):
                label = None
                if label_column:
                    label = tensor(
                        batch, [label_column], label_column_dtype, unsqueeze_label_tensor
                    )
                    del batch[label_column]
                yield features(batch), label

    return Batches()
