"""Files that other tools refuse."""

import gzip
import json

import pytest

from steplens import SteplensError
from steplens.core import limits
from tests.traces import US, by_name, frame, kinds_of, op, text, training

pytestmark = pytest.mark.usefixtures("scanner")
TEN = [op(f"op{index}", 10 * index, 5) for index in range(10)]


def with_raw_name(name, events=None):
    events = events or [op("first", 0, 5), frame("NAME", 10, 5), op("last", 20, 5)]
    return text(events).encode().replace(b"NAME", name)


def names(run):
    return run.table("events")["name"].to_list()


@pytest.mark.parametrize(
    "name",
    [r"torch\cuda\x.py(9): f", r"torch\nn\functional.py(3): g", r"C:\temp\run", r"a\utils\b.py"],
)
def test_raw_windows_paths_keep_their_backslashes(open_bytes, name):
    run = open_bytes(with_raw_name(name.encode()))
    assert names(run) == ["first", name, "last"]
    assert kinds_of(run.notes)["repaired_backslashes"] == 1


@pytest.mark.parametrize("name", [r"torch\nn\functional.py(3): g", "two\nlines", 'say "hi"\t'])
def test_properly_escaped_text_is_left_alone(open_events, name):
    run = open_events([frame(name, 0, 5)])
    assert names(run) == [name]
    assert not any(kind.startswith("repaired") for kind in kinds_of(run.notes))


def test_windows_paths_in_arguments_and_metadata(open_bytes):
    data = text([op("mm", 0, 5, {"Call stack": "PATH"})], traceName="PATH", rank=3)
    run = open_bytes(data.replace("PATH", r"torch\nn\modules\conv.py(4): f"))
    assert run.ops(by="stack")["stack"].to_list() == [r"torch\nn\modules\conv.py(4): f"]
    assert run.summary().ranks["rank"].to_list() == [3]


@pytest.mark.parametrize("name", ['lib = L("a", "b")\n', 'odd " quote', "ends in \\", '"'])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_bare_quotes(open_bytes, name, position):
    events = [op("NAME" if index == position else "ok", 10 * index, 5) for index in range(3)]
    run = open_bytes(with_raw_name(name.encode(), events))
    assert names(run) == [name if index == position else "ok" for index in range(3)]
    assert kinds_of(run.notes)["repaired_quotes"] == 1


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_junk_bytes_get_a_replacement_mark(open_bytes, pack):
    run = open_bytes(pack(with_raw_name(b"a\xf0\x28b", [op("NAME", 0, 5), op("last", 9, 2)])))
    assert by_name(run.ops(), "host_ns") == {"a\ufffd(b": 5 * US, "last": 2 * US}
    assert kinds_of(run.notes)["repaired_encoding"] == 1


def test_words_that_json_forbids_stay_text(open_bytes):
    run = open_bytes(text([op("mm", 0, 5, {"rate": "WORD", "n": 1})]).replace('"WORD"', "inf"))
    assert json.loads(run.table("args")["json"][0]) == {"rate": "inf", "n": 1}


@pytest.mark.parametrize("ending", ["]", ",]", ",", ""])
def test_a_bare_array_with_text_pids(open_bytes, ending):
    run = open_bytes(
        '[{"name":"mul","ph":"X","ts":6,"dur":5,"tid":1,"pid":"CPU functions"}' + ending
    )
    assert run.ops().select("name", "kind", "host_ns").rows() == [("mul", "op", 5 * US)]
    assert "truncated" not in kinds_of(run.notes)


def test_every_cut_keeps_the_events_before_it(open_bytes):
    data = text(TEN)
    for cut in range(data.index("op7") - 50, data.index("op8"), 3):
        run = open_bytes(data[:cut])
        assert names(run) == [f"op{index}" for index in range(data[:cut].count("}"))]
        assert "truncated" in kinds_of(run.notes)


def test_a_cut_gzip(open_bytes):
    packed = gzip.compress(text(TEN).encode(), compresslevel=0)
    run = open_bytes(packed[: packed.index(b"op7")])
    assert len(names(run)) == 7
    assert {"truncated", "compression"} <= kinds_of(run.notes).keys()
    assert not run.steps()["complete"].any()


def test_a_gzip_with_a_wrong_checksum_is_read_and_flagged(open_bytes):
    packed = gzip.compress(text(TEN * 100).encode(), compresslevel=0)
    run = open_bytes(packed[:-8] + bytes(4) + packed[-4:])
    assert len(names(run)) > 900
    assert "compression" in kinds_of(run.notes)


@pytest.mark.parametrize(
    "junk",
    [b"\0" * 40, b"<<<<<<< HEAD", b'"ts": ]]', b"\0" * (limits.MAX_EVENT_BYTES * 2)],
    ids=len,
)
def test_damage_in_the_middle_costs_one_event(open_bytes, junk):
    data = text(TEN, baseTimeNanoseconds=5).encode()
    at = data.index(b'"op4"') + 6
    run = open_bytes(data[:at] + junk + data[at + 10 :])
    assert names(run) == [f"op{index}" for index in range(10) if index != 4]
    (note,) = (note for note in run.notes if note.kind == "damaged")
    assert f"at byte {data.rindex(b'{', 0, at):,}" in note.message


def test_broken_metadata_does_not_hide_the_rank(open_bytes):
    data = text(TEN, user="BROKEN", rank=5).replace("BROKEN", 'a"b')
    assert open_bytes(data).summary().ranks["rank"].to_list() == [5]


def test_two_traces_in_one_file(open_bytes):
    run = open_bytes(text(TEN, rank=1) + text(TEN, rank=2))
    assert run.summary().ranks["rank"].to_list() == [1, 2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_windows_tools(open_bytes, encoding):
    data = json.dumps({"traceEvents": [op("é", 0, 5)]}, indent=2, ensure_ascii=False)
    assert names(open_bytes(data.replace("\n", "\r\n").encode(encoding))) == ["é"]


@pytest.mark.parametrize("respell", [float, str])
def test_whole_numbers_spelled_another_way(open_bytes, respell):
    clean = text(training(), rank=3, deviceProperties=[{"id": 0, "name": "A"}, {"id": 1}])
    run, reference = open_bytes(json.dumps(json.loads(clean, parse_int=respell))), open_bytes(clean)
    for table in ("tracks", "steps", "links", "collectives", "arg_values", "devices"):
        assert run.table(table).equals(reference.table(table)), table
    assert run.table("events").drop("args").equals(reference.table("events").drop("args"))


def test_one_event_per_line(open_bytes):
    assert len(names(open_bytes("\n".join(map(json.dumps, TEN))))) == 10


@pytest.mark.parametrize("depth", [limits.MAX_NESTING_DEPTH, 100_000])
@pytest.mark.parametrize("where", ["args", "name", "header"])
def test_deep_nesting_is_refused(open_bytes, depth, where):
    event = op("DEEP" if where == "name" else "mm", 0, 5, {"k": "DEEP" if where == "args" else 1})
    data = text([event, *TEN], k="DEEP" if where == "header" else 1)
    with pytest.raises(SteplensError, match="nested more than 64 levels"):
        open_bytes(data.replace('"DEEP"', "[" * (depth + 1) + "]" * (depth + 1)))


def test_nesting_within_the_limit_is_kept(open_bytes):
    deep = "[" * 60 + "]" * 60
    run = open_bytes(text([op("mm", 0, 5, {"k": "DEEP"})]).replace('"DEEP"', deep))
    assert run.table("args")["json"][0] == f'{{"k":{deep}}}'


@pytest.mark.parametrize("size", [limits.MAX_EVENT_BYTES + 10, 3 * limits.MAX_EVENT_BYTES])
def test_an_endless_string_is_refused(open_bytes, size):
    with pytest.raises(SteplensError, match="over 16 MiB"):
        open_bytes(with_raw_name(b"x" * size))


def test_a_decompression_bomb_is_refused_early(open_bytes, monkeypatch):
    monkeypatch.setattr(limits, "MIN_BYTES_FOR_RATIO", 8 * limits.MB)
    bomb = gzip.compress(b'{"traceEvents":[') + gzip.compress(b" " * 16 * limits.MB) * 500
    with pytest.raises(SteplensError, match="expands more than 500-fold"):
        open_bytes(bomb)


def test_the_decompressed_size_is_bounded(open_bytes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 500)
    with pytest.raises(SteplensError, match="expands past"):
        open_bytes(gzip.compress(text(TEN).encode()))


def test_endless_wrapping_is_refused(open_bytes):
    data = text(TEN).encode()
    for _ in range(limits.MAX_WRAPPING_DEPTH + 1):
        data = gzip.compress(data)
    with pytest.raises(SteplensError, match="layers deep"):
        open_bytes(data)
