"""A capture's tables as Chrome trace-event records, one line of JSON each."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import polars as pl

from steplens.core.arrays import Ints
from steplens.export.chrome_lanes import Lanes
from steplens.readers.chrome.vocabulary import BACKWARD_FLOWS, LAUNCH_FLOWS
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.frames import text_series
from steplens.store.schema import BACKWARD_LINK, DEVICE_WORK, POINTS, among

_ROWS_AT_ONCE = 100_000


def _quoted(text: Text) -> Text:
    return Text(text.codes, [msgspec.json.encode(value).decode() for value in text.values])


def _microseconds(name: str) -> pl.Expr:
    ns = pl.col(name)
    return pl.concat_str(ns // 1000, pl.lit("."), (ns % 1000).cast(pl.String).str.zfill(3))


def _joined(frame: pl.DataFrame, *parts: str | pl.Expr) -> bytes:
    """A record per row, each after a comma. A part that is null is left out."""
    pieces = (pl.lit(part) if isinstance(part, str) else part for part in (",\n{", *parts, "}"))
    text: str = frame.select(pl.concat_str(pieces, ignore_nulls=True).str.join("")).item()
    return text.encode() if len(frame) else b""


_PLACE = (',"pid":', pl.col("pid"), ',"tid":', pl.col("tid"), ',"ts":', _microseconds("ts"))


def event_records(tables: Tables, lanes: Lanes) -> Iterator[tuple[bytes, int]]:
    """Pieces of text, and how many events each holds."""
    events = tables.events
    names = _quoted(events.name)
    categories = _quoted(events.category)
    members = Text(tables.args.json.codes, [text[1:-1] for text in tables.args.json.values])
    values = tables.arg_values.take(np.argsort(tables.arg_values.event, kind="stable"))
    keys = _quoted(values.key)
    for first in range(0, len(events), _ROWS_AT_ONCE):
        rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(events)))
        own = np.arange(*np.searchsorted(values.event, [rows[0], rows[-1] + 1]))
        frame = pl.DataFrame(
            {
                "is_span": ~among(events.kind[rows], *POINTS),
                "cat": text_series(categories.take(rows)),
                "name": text_series(names.take(rows)),
                "pid": lanes.pid[rows],
                "tid": lanes.tid[rows],
                "ts": events.start_ns[rows],
                "dur": events.duration_ns[rows],
                "args": text_series(members.take(events.args[rows])),
                "lifted": _lifted(
                    values.event[own] - first, keys.take(own), values.value[own], len(rows)
                ),
            }
        )
        args = pl.concat_str("lifted", "args", separator=",", ignore_nulls=True)
        text = _joined(
            frame,
            pl.when("is_span").then(pl.lit('"ph":"X"')).otherwise(pl.lit('"ph":"i","s":"t"')),
            ',"cat":' + pl.col("cat"),
            *(',"name":', pl.col("name"), *_PLACE),
            pl.when("is_span").then(',"dur":' + _microseconds("dur")),
            pl.when(args != "").then(',"args":{' + args + "}"),
        )
        yield text, len(rows)


def _lifted(row: Ints, key: Text, value: Ints, size: int) -> pl.Series:
    frame = pl.DataFrame({"row": row, "key": text_series(key), "value": value})
    members = pl.concat_str("key", "value", separator=":").str.join(",")
    joined = frame.group_by("row", maintain_order=True).agg(members)
    return pl.repeat(None, size, dtype=pl.String, eager=True).scatter(joined["row"], joined["key"])


def flow_records(tables: Tables, lanes: Lanes, first_id: int) -> Iterator[bytes]:
    """An arrow for each link and each launch. Uses fewer ids than there are links and events."""
    events = tables.events
    links = tables.links
    work = events.of_kind(*DEVICE_WORK)
    work = work[events.launch[work] >= 0]
    launches = events.launch[work]
    kinds: Sequence[str] = [
        *(BACKWARD_FLOWS[0] if kind == BACKWARD_LINK else kind for kind in links.kind.values),
        LAUNCH_FLOWS[0],
    ]
    kind = _quoted(Text(np.append(links.kind.codes, np.full(len(work), len(kinds) - 1)), kinds))
    ends = {
        '"ph":"s"': (
            np.append(links.source, launches),
            np.append(links.source_ns, events.start_ns[launches]),
        ),
        '"ph":"f","bp":"e"': (
            np.append(links.target, work),
            np.append(links.target_ns, events.start_ns[work]),
        ),
    }
    for first in range(0, len(kind), _ROWS_AT_ONCE):
        rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(kind)))
        for opening, (event, time) in ends.items():
            place = {"pid": lanes.pid[event[rows]], "tid": lanes.tid[event[rows]], "ts": time[rows]}
            frame = pl.DataFrame(
                {"id": rows + first_id, "kind": text_series(kind.take(rows)), **place}
            )
            naming = (',"cat":', pl.col("kind"), ',"name":', pl.col("kind"), ',"id":', pl.col("id"))
            yield _joined(frame, opening, *naming, *_PLACE)


def counter_records(tables: Tables, lanes: Lanes) -> bytes:
    counters = tables.counters
    places = np.array([track.lanes[0] for track in lanes.tracks])[counters.track]
    frame = pl.DataFrame(
        {
            "name": text_series(_quoted(counters.name)),
            "series": text_series(_quoted(counters.series)),
            "pid": places[:, 0],
            "tid": places[:, 1],
            "ts": counters.time_ns,
            "value": counters.value,
        }
    )
    sample = (',"args":{', pl.col("series"), ":", pl.col("value"), "}")
    return _joined(frame, '"ph":"C","name":', pl.col("name"), *_PLACE, *sample)
