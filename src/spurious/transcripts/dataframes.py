"""Rows of a pandas `DataFrame` or a `datasets.Dataset`, as JSON values. Neither library is imported."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

_BATCH_SIZE = 1000


def is_table(value: object) -> bool:
    return _is_instance(value, "pandas", "DataFrame") or _is_dataset(value)


def iter_rows(data: Any) -> Iterable[Any]:
    """Return the rows of `data` if it is a table, or else its items."""
    if _is_instance(data, "pandas", "DataFrame"):
        return _iter_frame_rows(data)
    return data.with_format(None) if _is_dataset(data) else data  # type: ignore[no-any-return]


def _is_dataset(value: object) -> bool:
    return _is_instance(value, "datasets", "Dataset") or _is_instance(value, "datasets", "IterableDataset")


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _iter_frame_rows(frame: Any) -> Iterator[Any]:
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    for start in range(0, len(frame), _BATCH_SIZE):
        batch = frame.iloc[start : start + _BATCH_SIZE]
        yield from map(_convert_arrays, batch.astype(object).where(batch.notna(), None).to_dict("records"))


def _convert_arrays(value: Any) -> Any:
    """Replace NumPy arrays and scalars, which `read_parquet` puts in cells, with lists and Python scalars."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _convert_arrays(item) for key, item in value.items()}
    return list(map(_convert_arrays, value)) if isinstance(value, list | tuple) else value
