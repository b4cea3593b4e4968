"""Changes the rows and columns of SQLite and Parquet files."""

import io
import sqlite3
from contextlib import closing

import polars as pl

from fuzz.mutation.values import RandomValues


def sqlite(data: bytes, values: RandomValues) -> bytes | None:
    if not data.startswith(b"SQLite format 3\0"):
        return None
    rng = values.rng
    try:
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
            connection.deserialize(data)
            (table,) = rng.choice(connection.execute("select name from sqlite_master").fetchall())
            rows = connection.execute(f'select rowid, * from "{table}"')
            column = rng.randrange(1, len(rows.description))
            name = rows.description[column][0]
            row = rng.choice(rows.fetchall())
            new = values.value(row[column])
            if isinstance(new, list | dict):
                new = rng.choice([b"", b"\xff\0"])
            elif isinstance(new, int) and not -(2**63) <= new < 2**63:
                new = 2**63 - 1
            one = f"where rowid = {row[0]}"
            word = rng.choice(values.words).replace('"', "")
            statements = {
                f'update "{table}" set "{name}" = :new {one}': 20,
                f'update "{table}" set "{name}" = :new': 4,
                f'update "{table}" set "{name}" = cast(x\'ff\' as text) {one}': 1,
                f'insert into "{table}" select * from "{table}" {one}': 2,
                f'delete from "{table}" {one}': 2,
                f'delete from "{table}"': 1,
                f'drop table "{table}"': 1,
                f'alter table "{table}" drop column "{name}"': 2,
                f'alter table "{table}" add column "{word}"': 1,
            }
            connection.execute(*rng.choices([*statements], [*statements.values()]), {"new": new})
            return connection.serialize()
    except (sqlite3.Error, IndexError, ValueError, MemoryError):
        return None


def parquet(data: bytes, values: RandomValues) -> bytes | None:
    if not data.startswith(b"PAR1"):
        return None
    try:
        frame = pl.read_parquet(data)
        rng = values.rng
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return None
    name = rng.choice(frame.columns)
    action = rng.random()
    cells = frame[name].to_list()
    dtype = frame[name].dtype
    if action < 0.03 and frame.width > 1:
        frame = frame.drop(name)
    elif action < 0.1:
        other = rng.choice([pl.String, pl.Float64, pl.Boolean, pl.UInt64, pl.Int8])
        if dtype != pl.String or other != pl.Boolean:
            frame = frame.with_columns(frame[name].cast(other, strict=False))
    elif action < 0.25:
        rows = rng.choices(range(len(frame)), k=rng.randint(0, len(frame) + 1) * bool(cells))
        frame = frame[rng.choice([rows, sorted(set(rows))])]
    elif cells:
        at = rng.randrange(len(cells))
        new = rng.choice([values.value(cells[at]), rng.choice(cells)])
        is_plain = isinstance(new, str | float) or (isinstance(new, int) and abs(new) < 2**63)
        cell = pl.Series([new if is_plain else None])
        if cell.dtype != pl.String or dtype != pl.Boolean:
            cells[at] = cell.cast(dtype, strict=False)[0]
        frame = frame.with_columns(pl.Series(name, cells, dtype))
    frame.write_parquet(written := io.BytesIO())
    return written.getvalue()
