"""pandas objects in a form that another release of pandas can rebuild.

Its own pickles hold its internals, which change. Here each column goes as NumPy's or Arrow's
buffers, and is rebuilt with public constructors. One Arrow table for the whole frame would not do:
it turns lists into arrays and labels into text, and refuses mixed columns and repeated labels.
"""

from __future__ import annotations

import datetime
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Union

import numpy
import pandas

from glue_ray_magics.common.moved import pickle_by_stored_path

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from pandas.api.extensions import ExtensionArray
    from pandas.tseries.offsets import BaseOffset

    Column = Union[NDArray[Any], ExtensionArray]
    Zone = Union[str, datetime.tzinfo, None]

_MASKED = (pandas.arrays.IntegerArray, pandas.arrays.FloatingArray, pandas.arrays.BooleanArray)


def reduce_pandas(value: object, *, arrow: bool) -> Any:
    """Answers as `__reduce__` does. `arrow` says whether both sides have pyarrow."""
    if isinstance(value, pandas.DataFrame):
        columns = [_column(column) for _, column in value.items()]
        return _frame, (columns, value.index, value.columns, value.attrs)
    if isinstance(value, pandas.Series):
        return _series, (_column(value), value.index, value.name, value.attrs)
    if isinstance(value, pandas.RangeIndex):
        return _range_index, (value.start, value.stop, value.step, value.name)
    if isinstance(value, pandas.MultiIndex):
        return _multi_index, (list(value.levels), list(value.codes), list(value.names))
    if isinstance(value, pandas.Index):
        is_regular = getattr(value, "freq", None) and not isinstance(value, pandas.PeriodIndex)
        return _index, (_column(value), value.name, value.freq if is_regular else None)
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return _taken_apart(value, arrow)
    if isinstance(value, pandas.Timestamp):
        return _timestamp, (value.to_datetime64(), _zone(value.tz))
    if isinstance(value, pandas.Timedelta):
        return _timedelta, (value.to_timedelta64(),)
    if isinstance(value, pandas.Period):
        return _period, (value.ordinal, value.freq)
    if isinstance(value, pandas.offsets.BaseOffset):
        # Not by its short name, such as "M" or "ME", which has changed.
        details = {key: each for key, each in value.kwds.items() if key != "calendar"}
        return _offset, (type(value).__name__, value.n, value.normalize, details)
    if value is pandas.NaT:
        return _timedelta, (None,)
    return NotImplemented


def _column(values: pandas.Series | pandas.Index) -> Column:
    return values.to_numpy() if isinstance(values.dtype, numpy.dtype) else values.array


def _taken_apart(array: ExtensionArray, arrow: bool) -> Any:
    dtype = array.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return _categorical, (array.codes, array.categories, array.ordered)
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return _zoned, (array.tz_convert(None).to_numpy(), _zone(array.tz))
    if isinstance(array, _MASKED):
        filled = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return _masked, (filled, array.isna())
    if isinstance(dtype, pandas.StringDtype):
        if arrow:
            import pyarrow

            return _text, (pyarrow.array(array), dtype.na_value is pandas.NA)
        return _text, (array.to_numpy(object, na_value=None), dtype.na_value is pandas.NA)
    if isinstance(dtype, pandas.PeriodDtype):
        return _periods, (array.asi8, array.freq)
    if isinstance(dtype, pandas.IntervalDtype):
        return _intervals, (array.left, array.right, array.closed)
    if isinstance(dtype, pandas.SparseDtype):
        return _sparse, (array.to_dense(), array.fill_value)
    if type(dtype).__name__ == "ArrowDtype" and arrow:
        return _arrow_backed, (array.__arrow_array__(),)
    if not type(dtype).__module__.startswith(("pandas", "numpy")):
        return NotImplemented
    return _array, (numpy.asarray(array),)


def _zone(zone: datetime.tzinfo | None) -> Zone:
    """By name or offset, since the two sides may use different time zone libraries."""
    if zone is None or isinstance(zone, datetime.timezone):
        return zone
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    offset = zone.utcoffset(None)
    return zone if offset is None else datetime.timezone(offset)


def _as_series(values: Column) -> pandas.Series:
    # Without a type, pandas would take a column of objects for text or for dates.
    return pandas.Series(values, dtype=object if values.dtype == object else None, copy=False)


def _frame(
    columns: list[Any], index: pandas.Index, labels: pandas.Index, attributes: dict[Any, Any]
) -> pandas.DataFrame:
    numbered = dict(enumerate(map(_as_series, columns)))
    frame = pandas.DataFrame(numbered, index=pandas.RangeIndex(len(index)))
    frame.index, frame.columns, frame.attrs = index, labels, attributes
    return frame


def _series(
    values: Column, index: pandas.Index, name: Hashable, attributes: dict[Any, Any]
) -> pandas.Series:
    series = _as_series(values)
    series.index, series.name, series.attrs = index, name, attributes
    return series


def _range_index(start: int, stop: int, step: int, name: Hashable) -> pandas.RangeIndex:
    return pandas.RangeIndex(start, stop, step, name=name)


def _multi_index(levels: list[Any], codes: list[Any], names: list[Any]) -> pandas.MultiIndex:
    return pandas.MultiIndex(levels=levels, codes=codes, names=names)


def _index(values: Column, name: Hashable, frequency: BaseOffset | None) -> pandas.Index:
    dtype = object if values.dtype == object else None
    index = pandas.Index(values, dtype=dtype, name=name, tupleize_cols=False)
    if frequency is None:
        return index
    try:
        return type(index)(index, freq=frequency)
    except ValueError:  # pandas 3 changed what a day is across a change of clocks
        return index


def _array(values: NDArray[Any]) -> ExtensionArray:
    return _as_series(values).array


def _categorical(
    codes: NDArray[Any], categories: pandas.Index, ordered: bool
) -> pandas.Categorical:
    return pandas.Categorical.from_codes(codes, categories, ordered)


def _zoned(in_utc: NDArray[Any], zone: Zone) -> ExtensionArray:
    return pandas.DatetimeIndex(in_utc).tz_localize("UTC").tz_convert(zone).array


def _masked(values: NDArray[Any], missing: NDArray[Any]) -> ExtensionArray:
    integers, floats, booleans = _MASKED
    return {"f": floats, "b": booleans}.get(values.dtype.kind, integers)(values, missing)


def _text(values: Any, is_nullable_type: bool) -> Column:
    """Text in pandas 3's default type gets this release's default type."""
    dtype = pandas.StringDtype() if is_nullable_type else pandas.Series([""]).dtype
    if not isinstance(values, numpy.ndarray):
        if getattr(dtype, "storage", None) == "pyarrow":
            return dtype.__from_arrow__(values)
        values = values.to_pandas().to_numpy(object)
    if isinstance(dtype, pandas.StringDtype):
        return pandas.array(values, dtype=dtype)
    return numpy.where(pandas.isna(values), numpy.nan, values)


def _offset(name: str, count: int, normalize: bool, details: dict[str, Any]) -> BaseOffset:
    return getattr(pandas.offsets, name)(n=count, normalize=normalize, **details)


def _periods(ordinals: NDArray[Any], frequency: BaseOffset) -> ExtensionArray:
    return pandas.arrays.PeriodArray(ordinals, dtype=pandas.PeriodDtype(frequency))


def _period(ordinal: int, frequency: BaseOffset) -> pandas.Period:
    return _periods(numpy.array([ordinal]), frequency)[0]


def _intervals(left: pandas.Index, right: pandas.Index, closed: str) -> ExtensionArray:
    return pandas.arrays.IntervalArray.from_arrays(left, right, closed)


def _sparse(values: NDArray[Any], fill_value: object) -> ExtensionArray:
    return pandas.arrays.SparseArray(values, fill_value=fill_value)


def _arrow_backed(values: Any) -> ExtensionArray:
    if hasattr(pandas.arrays, "ArrowExtensionArray"):
        return pandas.arrays.ArrowExtensionArray(values)
    return values.to_pandas().array


def _timestamp(in_utc: numpy.datetime64, zone: Zone) -> pandas.Timestamp:
    moment = pandas.Timestamp(in_utc)
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _timedelta(value: numpy.timedelta64 | None) -> pandas.Timedelta:
    return pandas.Timedelta(value)


pickle_by_stored_path(__name__)
