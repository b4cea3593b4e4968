"""Read-only SQL over a run's tables."""

import re
from functools import cached_property
from threading import TIMEOUT_MAX, Timer

import duckdb
import polars as pl

from steplens.analysis.cut import cut
from steplens.analysis.result import AnalysisTable
from steplens.core.errors import SteplensError
from steplens.core.notes import valid_utf8
from steplens.store.dataset import Dataset
from steplens.store.frames import TABLE_NAMES, empty_frame, load_table

_SANDBOX_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_LOCK_DOWN = """
    SET enable_progress_bar = false;
    SET enable_external_access = false;
    SET lock_configuration = true
"""
_MAX_MEMORY = "4GB"
_READ_ONLY_STATEMENTS = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN)
_PLAIN_TYPES = {
    *("boolean", "tinyint", "smallint", "integer", "bigint", "hugeint", "float", "double"),
    *("utinyint", "usmallint", "uinteger", "ubigint", "decimal", "varchar", "list", "struct"),
}


class _LazyTable:
    """Arrow's C interface to a table that is only built if the query reads it."""

    def __init__(self, name: str, dataset: Dataset) -> None:
        self._name = name
        self._dataset = dataset
        self.failure: SteplensError | None = None

    @cached_property
    def _frame(self) -> pl.DataFrame:
        try:
            return load_table(self._name, self._dataset)
        except SteplensError as error:
            self.failure = error
            raise

    def __arrow_c_schema__(self) -> object:
        return empty_frame(self._name, self._dataset).schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._frame.__arrow_c_stream__(requested_schema)


def sql(
    dataset: Dataset, query: str, max_rows: int | None = None, seconds: float | None = None
) -> AnalysisTable:
    """Runs one SELECT statement, with no access to files, for at most `max_rows` and `seconds`."""
    dataset = cut(dataset)
    tables = {name: _LazyTable(name, dataset) for name in TABLE_NAMES}
    with duckdb.connect(config=_SANDBOX_CONFIG) as connection:
        for name, table in tables.items():
            connection.register(name, table)
        if seconds:
            connection.execute(f"SET memory_limit = '{_MAX_MEMORY}'")
        connection.execute(_LOCK_DOWN)
        timer = Timer(seconds or TIMEOUT_MAX, connection.interrupt)
        timer.start()
        try:
            statements = connection.extract_statements(valid_utf8(query))
            if len(statements) != 1 or statements[0].type not in _READ_ONLY_STATEMENTS:
                raise SteplensError("sql only reads the run; give it one SELECT statement")
            relation = connection.sql(statements[0].query)
            return AnalysisTable(_fetch(relation.limit(max_rows) if max_rows else relation))
        except (duckdb.Error, pl.exceptions.PolarsError) as error:
            failure = next((table.failure for table in tables.values() if table.failure), None)
            if "interrupt" in str(error).lower() and seconds:
                failure = SteplensError(
                    f"the query took over {seconds:g} s; narrow it, or use the command line"
                )
            raise failure or _to_user_error(error) from None
        finally:
            timer.cancel()


def _fetch(relation: duckdb.DuckDBPyRelation) -> pl.DataFrame:
    """Fetches a result as a frame with distinct column names, and only types that JSON can hold."""
    names: list[str] = []
    for name in relation.columns:
        while name in names:
            name += "_"
        names.append(name)
    columns = (
        f"#{position}{'' if _is_plain(type_.id, str(type_)) else '::VARCHAR'} AS c{position}"
        for position, type_ in enumerate(relation.types, start=1)
    )
    frame = pl.DataFrame(relation.project(", ".join(columns)))
    return pl.DataFrame(
        {name: _convert_decimals(column) for name, column in zip(names, frame, strict=True)}
    )


def _is_plain(outer_type: str, whole_type: str) -> bool:
    """Whether both a data frame and JSON can hold it. Other types become text."""
    return outer_type in _PLAIN_TYPES and not re.search("INTERVAL|UNION|BIT|VARIANT", whole_type)


def _convert_decimals(column: pl.Series) -> pl.Series:
    """Makes decimals integers or floats. DuckDB sums integers as 128-bit decimals."""
    if not isinstance(column.dtype, pl.Decimal):
        return column
    whole = column.cast(pl.Int64, strict=False)
    is_exact = not column.dtype.scale and whole.null_count() == column.null_count()
    return whole if is_exact else column.cast(pl.Float64)


def _to_user_error(error: Exception) -> SteplensError:
    if isinstance(error, duckdb.PermissionException):
        return SteplensError("sql only reads the run; it has no access to files or extensions")
    cause = " ".join(str(error).split("\n\n")[0].split())
    return SteplensError(f"the query failed: {cause}; `SHOW TABLES` and `DESCRIBE events` may help")
