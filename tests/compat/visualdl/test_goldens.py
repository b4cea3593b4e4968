"""Replays what VisualDL 2.5.3 answered. Its bugs go by their numbers in the specification."""

import json
from collections import Counter
from itertools import groupby

import pytest

from steplens.core.wire import Message, fields
from tests.compat.visualdl.client import Client
from tests.formats import message

RUNS = (
    *("cpu_base", "cpu_slow", "cpu_static", "cpu_twin", "cpu_twin_pb", "cpu_paddle33"),
    *("cpu_paddle33_pb", "cpu_paddle33_keyrenamed", "gpu_synthetic", "gpu_synthetic_edge"),
)
UNREAD_BY_VISUALDL = ("cpu_paddle33", "cpu_paddle33_pb")
READ = [run for run in RUNS if run not in UNREAD_BY_VISUALDL]
STUBS = ("operator/stack_table", "comparison/")
TIED_ON = {"memory/memory_events": "Size", "memory/op_memory_events": "IncreasedSize"}
OPERATOR, OPERATOR_INNER = 0, 8


@pytest.fixture
def goldens(shared, monkeypatch):
    if not (shared / "visualdl" / "golden").is_dir():
        pytest.skip("VisualDL's answers are absent")
    monkeypatch.chdir(shared / "visualdl")
    return lambda run: json.loads((shared / "visualdl/golden" / f"{run}.json").read_text("utf-8"))


def assert_close(ours, theirs, where):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_close(ours[key], theirs[key], (*where, key))
    elif isinstance(theirs, list):
        assert isinstance(ours, list) and len(ours) == len(theirs), where
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_close(*pair, (*where, at))
    elif type(theirs) in (int, float):
        assert type(ours) in (int, float) and abs(ours - theirs) < 0.01 + 1e-6, where
    else:
        assert type(ours) is type(theirs) and ours == theirs, where


def untied(rows, key):
    """Neighbours with the same key are put in a fixed order, and nothing else moves."""

    def text(row):
        return json.dumps(row, sort_keys=True)

    return [
        row for _, tied in groupby(rows, lambda row: row[key]) for row in sorted(tied, key=text)
    ]


def comparable(route, data):
    """Without the order of workers and of tied rows, which VisualDL does not fix."""
    if not data:
        return data
    if route == "workers":
        return sorted(data)
    if route == "distributed/info":
        return sorted(data, key=lambda row: row["worker_name"])
    if route == "distributed/histogram":
        workers = zip(data["worker_name"], *data["data"], strict=True)
        return data | {"worker_name": None, "data": sorted(map(list, workers))}
    if route == "memory/curve":
        return {key: rows if key == "name" else untied(rows, 0) for key, rows in data.items()}
    if route in TIED_ON:
        return data | {"data": untied(data["data"], TIED_ON[route])}
    if route == "operator/pie_expand" and len(data["phase_type"]) == 21:
        # B10: in the last column VisualDL books `infer_meta` under `others`.
        shape, *between, others = (list(row) for row in data["data"])
        others[-1], shape[-1] = others[-1] + shape[-1], None
        return data | {"data": [shape, *between, others]}
    return data


def assert_matches(ask, entry, **params):
    route, theirs = entry["route"], entry["response"]
    ours = ask.envelope(route, **entry["params"] | params)
    assert ask.call(route, entry["params"] | params)[2] == entry.get("headers")
    if theirs["status"] == -1:
        ours["msg"] = theirs["msg"]
    pair = (each | {"data": comparable(route, each["data"])} for each in (ours, theirs))
    assert_close(*pair, (route, str(entry["params"])))


def is_plain(entry):
    return not (entry.get("bug") or entry.get("reduced") or entry["route"].startswith(STUBS))


def lost_memory_records(run, entry):
    """B9 shapes these. The synthetic runs have every record inside an operator."""
    return run.startswith("cpu") and entry["route"].startswith("memory/") and "headers" in entry


@pytest.mark.parametrize("run", RUNS)
def test_answers_match(goldens, run):
    ask = Client(f"logs/{run}")
    entries = [e for e in goldens(run) if is_plain(e) and not lost_memory_records(run, e)]
    assert entries
    for entry in entries:
        assert_matches(ask, entry)


def json_without_lost_records(data):
    trace = json.loads(data)
    spans = [e for e in trace["traceEvents"] if e.get("ph") == "X"]
    spans = [e for e in spans if e["cat"] != "DygraphKernelLaunch"]
    first = min(span["ts"] for span in spans)
    times = [[float(e["args"][k].split()[0]) for k in ("start_time", "end_time")] for e in spans]

    def is_lost(record):
        thread, time = record["tid"].split("(")[0] + "(", record["ts"] - first
        around = sorted(
            (end - start, span["cat"])
            for span, (start, end) in zip(spans, times, strict=True)
            if start <= time <= end and span["tid"].startswith(thread)
        )
        kinds = [kind for _, kind in around]
        return not kinds or (kinds[0] == "OperatorInner" and kinds[1:2] != ["Operator"])

    kept = [e for e in trace["traceEvents"] if e.get("ph") != "i" or not is_lost(e)]
    return json.dumps(trace | {"traceEvents": kept}).encode()


def protobuf_without_lost_records(data):
    def rewritten(encoded, change):
        plain = ((n, v if isinstance(v, int) else bytes(v)) for n, v in fields(encoded))
        return message(*((n, new) for n, v in plain if (new := change(n, v)) is not None))

    def thread(encoded):
        nodes = Message(encoded).messages(2)
        kind = {node.whole(1): node.message(3).whole(2) for node in nodes}

        def node(encoded):
            own, parent = Message(encoded).whole(1), Message(encoded).whole(2)
            is_lost = parent < 0 or (kind[own] == OPERATOR_INNER and kind[parent] != OPERATOR)
            return rewritten(encoded, lambda n, v: None if n == 5 and is_lost else v)

        return rewritten(encoded, lambda n, v: node(v) if n == 2 else v)

    return rewritten(data, lambda n, v: thread(v) if n == 3 else v)


@pytest.mark.parametrize("run", [run for run in READ if run.startswith("cpu")])
def test_memory_matches_without_the_records_that_visualdl_loses(
    goldens, shared, tmp_path, monkeypatch, run
):
    (copy := tmp_path / "logs" / run).mkdir(parents=True)
    for file in (shared / "visualdl" / "logs" / run).iterdir():
        without = (
            protobuf_without_lost_records if file.suffix == ".pb" else json_without_lost_records
        )
        (copy / file.name).write_bytes(without(file.read_bytes()))
    monkeypatch.chdir(tmp_path)
    ask = Client(f"logs/{run}")
    entries = [e for e in goldens(run) if is_plain(e) and lost_memory_records(run, e)]
    assert entries
    for entry in entries:
        assert_matches(ask, entry)


@pytest.mark.parametrize("run", READ)
def test_traces_have_the_same_events_and_the_curve_has_every_record(goldens, run):
    ask = Client(f"logs/{run}")
    entries = [e for e in goldens(run) if e["route"] == "trace" and e.get("reduced")]
    assert entries
    for entry in entries:
        trace, facts = ask("trace", **entry["params"]), entry["response"]["data"]
        events = trace["traceEvents"]
        assert Counter(e["cat"] for e in events if "cat" in e) == facts["events_by_cat"]
        if facts["equals_source_json"]:
            assert (list(trace), len(events)) == (facts["top_level_keys"], facts["event_count"])
        (place,) = (row["device"] for row in ask("memory/devices", **entry["params"]))
        curve = ask("memory/curve", **entry["params"], device_type=place)
        assert len(curve["Allocated"]) == facts["events_by_ph"]["i"]


def test_descriptions_have_the_same_keys(goldens):
    entry = next(e for e in goldens("cpu_base") if e["route"] == "descriptions")
    assert list(Client("logs/cpu_base")("descriptions")) == list(entry["response"]["data"])


def test_paddle_3_loads_as_it_would_under_the_old_key(goldens):
    """B1."""
    text, protobuf = Client("logs/cpu_paddle33"), Client("logs/cpu_paddle33_pb")
    for entry in goldens("cpu_paddle33_keyrenamed"):
        if is_plain(entry) and not entry["route"].startswith(("runs", "memory/")):
            assert_matches(text, entry, run="logs/cpu_paddle33")
            if entry["route"] in ("views", "spans", "overview/model_perspective"):
                assert_matches(protobuf, entry, run="logs/cpu_paddle33_pb")


def test_the_slow_run_is_slow_in_its_loader(goldens):
    sides = {"base_run": "logs/cpu_base", "exp_run": "logs/cpu_slow", "time_unit": "us"}
    sides |= {"base_worker": "worker0", "exp_worker": "worker0", "base_span": 0, "exp_span": 0}
    ask = Client("logs", **sides)
    assert ask("runs") == [f"logs/{run}" for run in sorted(RUNS)]
    change = ask("comparison/phase_diff")
    step, *stages = change["cpu"]
    assert change["phase_type"][1 + stages.index(max(stages))] == "Dataloader"
    assert sum(stages) == pytest.approx(step, abs=0.05)
    rows = ask("comparison/phase_table_inner", phase_name="Forward")["events"]
    assert [row["name"] for row in rows if row["exp_calls"] > row["base_calls"]] == ["tanh dygraph"]
