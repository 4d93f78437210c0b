"""Convert the frames and series of other libraries (polars, PyArrow, xarray) to pandas."""

from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd
import xarray as xr


def convert_to_pandas(source: Any) -> Any:
    """Convert a frame or series of any library to pandas. Other objects are returned unchanged."""
    if isinstance(source, xr.DataArray):
        return source.to_pandas() if source.ndim in (1, 2) else source
    if type(source).__module__.partition(".")[0] in ("builtins", "numpy", "pandas"):
        return source
    wrapped = nw.from_native(source, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        wrapped = wrapped.collect()
    if isinstance(wrapped, nw.Series):
        return _convert_series(wrapped)
    if not isinstance(wrapped, nw.DataFrame):
        return source
    frame = pd.DataFrame({column.name: _convert_series(column) for column in wrapped.iter_columns()})
    if wrapped.columns == [f"column_{index}" for index in range(frame.shape[1])]:
        frame.columns = pd.RangeIndex(frame.shape[1])  # polars generates these names for an unnamed array
    return frame


def get_row_labels(source: Any) -> pd.Index | None:
    """Return the index of a pandas or xarray object, or None for a type that does not label its rows."""
    if isinstance(source, xr.DataArray):
        source = convert_to_pandas(source)
    return source.index.to_flat_index() if isinstance(source, pd.Series | pd.DataFrame) else None


def _convert_series(series: nw.Series[Any]) -> pd.Series:
    # `to_pandas` requires PyArrow, which polars does not install.
    dtype, name = series.dtype, series.name or None
    if isinstance(dtype, nw.List | nw.Array | nw.Struct):
        return pd.Series(series.to_list(), dtype=object, name=name)
    column = pd.Series(series.to_numpy(), name=name)
    if isinstance(dtype, nw.Enum):
        return column.astype(pd.CategoricalDtype(list(dtype.categories), ordered=True))
    if isinstance(dtype, nw.Categorical):
        return column.astype("category")
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
        return column.dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    return column
