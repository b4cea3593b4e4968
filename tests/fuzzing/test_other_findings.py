"""Settings, and files that steplens itself writes, that once caused a traceback or a hang."""

import json
import struct
import zlib

import polars as pl
import pytest

import steplens
from steplens import SteplensError
from steplens.core.numbers import NumberSet
from steplens.core.units import parse_bytes, parse_time_range
from steplens.metrics._slots import DamagedSlotError, read_slot
from steplens.sharding import Layout, Mesh
from steplens.taxonomy.stable_names import stable_name
from tests import machine, traces
from tests.monitor.folders import write_rank

COUNTER = ["steps", "Counter", ["phase"], [], "", 1]


def slot(path, *keys):
    body = b""
    for key, words in zip(keys, (b"", bytes(16)), strict=True):
        key = key if isinstance(key, bytes) else json.dumps(key).encode()
        key += b" " * (-len(key) % 8)
        body += struct.pack("III4x", len(key), len(words), zlib.crc32(key)) + key + words
    path.write_bytes(b"steplens-slot-1\n" + struct.pack("Q", 24 + len(body)) + body)
    return list(read_slot(path))


@pytest.mark.parametrize(
    "keys",
    [
        *((COUNTER, cell) for cell in (b"[24,", b"\xff", b"[" * 3000, [], [[], []], [24, [1]])),
        *((COUNTER, [24, labels]) for labels in ([], ["a", "b"], ["\ud800"], "a")),
        *(([*COUNTER[:at], [[]], *COUNTER[at + 1 :]], [24, ["a"]]) for at in range(6)),
    ],
    ids=lambda keys: repr(keys)[:99],
)
def test_a_metric_record_of_the_wrong_form_is_damage(tmp_path, keys):
    assert [each.labels for each in slot(tmp_path / "slot", COUNTER, [24, ["a"]])] == [("a",)]
    with pytest.raises(DamagedSlotError):
        slot(tmp_path / "slot", *keys)


def test_more_axes_than_an_array_can_have():
    with pytest.raises(SteplensError, match="600 axes"):
        Mesh({f"axis{number}": 999_999_999 for number in range(600)})
    with pytest.raises(SteplensError, match="no tensor has 70 dimensions"):
        Layout([None] * 70, Mesh("dp=2"))


def test_spaces_are_passed_over_once():
    """At this length, trying each way to share them out took hours."""
    with pytest.raises(SteplensError, match="no time range"):
        parse_time_range("1-2" + " " * 10**6 + "x")
    with pytest.raises(SteplensError, match="no size"):
        parse_bytes("1" + " " * 10**6 + "!")
    with pytest.raises(SteplensError, match="no list of numbers"):
        NumberSet.of("1-" + " " * 10**6 + "x")


def test_a_name_that_almost_ends_in_a_serial():
    """Each digit doubled the time."""
    assert stable_name(name := f"triton_poi_{'1' * 80}X") == name
    assert stable_name("triton_poi_fused_add_12_0d1de2_") == "triton_poi_fused_add"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("nodes = " + "[" * 3000, "nested too deeply"),
        ("nodes = " + "9" * 5000, "digits"),
        ('device = "h100"\nlink_gb_s = 1e-320', "link_gb_s"),
    ],
    ids=["deep", "long", "tiny"],
)
def test_a_spec_file_past_pythons_limits(tmp_path, cli, text, words):
    (tmp_path / "cluster.toml").write_text(text)
    assert words in cli("devices", tmp_path / "cluster.toml").refusal


def test_a_shape_or_scalar_that_no_op_can_have(open_events, cli):
    vast = machine.shapes([10**400, 2], [2, 2])
    deep = machine.shapes([1, 1, 4, 4], [1, 1, 2, 2], []) | {"Concrete Inputs": ["[" * 3000] * 9}
    events = []
    for at, (name, args) in enumerate({"aten::mm": vast, "aten::convolution": deep}.items(), 1):
        events += [traces.op(name, 10 * at, 5, args), traces.launch(at, 10 * at + 1)]
        events.append(traces.kernel("k", 10 * at + 5, 2, at))
    path = open_events(events)._dataset.path
    assert not any(
        row["flops"] for row in cli("roofline", path, "--device=h100", "--json").json["rows"]
    )


@pytest.fixture
def saved(training_file, tmp_path):
    return steplens.open(training_file).export(tmp_path / "run.steplens")


@pytest.mark.parametrize(
    ("table", "edit", "words"),
    [
        ("devices", pl.DataFrame.clear, "is empty"),
        ("devices", lambda rows: rows.with_columns(device=pl.lit("9")), "devices that are not"),
        ("steps", pl.DataFrame.reverse, "out of order"),
        ("events", lambda rows: rows.with_columns(-pl.col("duration_ns")), "`duration_ns`"),
        ("events", lambda rows: rows.with_columns(pl.col("start_ns").reverse()), "not sorted"),
        ("events", lambda rows: rows.with_columns(name=None), "a null in `name`"),
        ("events", lambda rows: rows.with_columns(kind=None), "damaged"),
        ("events", lambda rows: rows.with_columns(start_ns=None), "damaged"),
        ("events", lambda rows: rows.with_columns(step=2**32 + 1), "damaged"),
        ("args", lambda rows: rows.with_columns(shapes=pl.lit("[")), "`shapes`"),
    ],
)
def test_an_edited_table_of_a_saved_run(saved, cli, table, edit, words):
    path = saved / table / "rank0-capture0.parquet"
    edit(pl.read_parquet(path.read_bytes())).write_parquet(path)
    assert words in cli(saved).refusal


@pytest.mark.parametrize("value", ["9" * 30, "[" * 9000], ids=["long", "deep"])
def test_an_edited_manifest(saved, cli, value):
    path = saved / "steplens-run.json"
    path.write_text(path.read_text().replace('"world_size": null', f'"world_size": {value}'))
    assert "is damaged" in cli(saved).refusal


def test_a_saved_cut_that_holds_no_step(open_events, tmp_path, cli):
    run = open_events([traces.op("early", 1, 1), *traces.training(1, start=1000)])
    cut = run.export(tmp_path / "cut.steplens", time="0-5us")
    assert cli("idle", cut, "--json").json["rows"] == []


def test_a_status_with_odd_text_and_times(tmp_path, cli):
    write_rank(tmp_path, 0, 2, host="node\udcff", interval_ns=0, time_ns=2**62, hang_ns=2**63)
    write_rank(tmp_path, 1, 2, slowdown=1.7e308)
    rows = cli("watch", tmp_path, "--capture", "--json").json["rows"]
    assert [row["host"] for row in rows] == ["node?"]
