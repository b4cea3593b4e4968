"""The envelope, the names of runs, and bad input."""

import gzip
import json

import pytest

from steplens.compat.visualdl.api import ROUTES, Catalog, create_profiler_api_call
from steplens.ingest.library import Library
from steplens.readers.rules import TraceRules
from tests import formats, traces
from tests.compat.visualdl.client import Client, client_of


def test_the_call_returns_what_visualdls_does(tmp_path):
    call = create_profiler_api_call(str(tmp_path))
    body, *rest = call("no/such/route", {})
    assert isinstance(body, str) and rest == ["application/json", None]
    assert json.loads(body) == {"status": 1, "msg": "api not found", "data": None}
    body, *rest = call("trace", {})
    assert rest == ["application/json", {"content-encoding": "gzip"}]
    assert json.loads(gzip.decompress(body)) == {"status": 0, "msg": "", "data": []}


def test_a_server_gets_plain_bodies_and_is_told_which_to_compress(tmp_path):
    api = Catalog({str(tmp_path): Library(tmp_path, TraceRules.load())})
    replies = {route: api.call(route, {}) for route in ROUTES}
    assert all(json.loads(reply.body)["status"] == 0 for reply in replies.values())
    assert {route for route, reply in replies.items() if reply.is_gzipped} == {
        *("trace", "memory/curve", "memory/memory_events", "memory/op_memory_events")
    }


def test_descriptions_come_in_two_languages(tmp_path):
    ask = Client(tmp_path)
    english, chinese = ask("descriptions", lang="fr"), ask("descriptions")
    assert chinese == ask("descriptions", lang="ZH") == ask("descriptions", lang="undefined")
    assert english.keys() == chinese.keys() and len(english) == 6
    assert all(english[key].isascii() and not chinese[key].isascii() for key in english)


def test_runs_are_named_from_the_folders_as_given_and_noticed_later(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ask = Client(["./first", "second"])
    assert ask("runs") == ask("component_tabs") == []
    for folder in ("first/job", "second"):
        traces.write(tmp_path / folder / "rank0.json", traces.training(), rank=0)
    assert "Overview" in ask("views", run="second")
    assert ask("runs") == ["./first/job", "second"]


def test_paddles_workers_are_one_run(tmp_path):
    for worker in ("host_apid_7", "host_bpid_7"):
        (tmp_path / f"{worker}_time_1.paddle_trace.json").write_bytes(formats.paddle_job())
    ask = Client(tmp_path, run=str(tmp_path))
    assert ask("runs") == [str(tmp_path)]
    assert ask("workers", view="Trace") == ["host_apid_7", "host_bpid_7"]


def test_no_name_leads_out_of_the_log_folder(tmp_path):
    for folder in ("logs/job", "private"):
        traces.write(tmp_path / folder / "rank0.json", traces.training(), rank=0)
    ask = Client(tmp_path / "logs", worker="rank0", span=0)
    assert ask("trace", run="job")
    for run in ("../private", tmp_path / "private", f"{tmp_path}/logs/../private", "job/..", "\0"):
        assert ask("trace", run=run) == []
    assert ask("trace", run="job", worker="../../private/rank0") is None


def test_a_broken_run_says_so_and_leaves_the_others(tmp_path):
    good = client_of(tmp_path / "good", formats.paddle_job()).defaults
    (tmp_path / "bad").mkdir()
    (file := tmp_path / "bad" / "w_time_1.paddle_trace.json").write_bytes(formats.paddle_job()[:60])
    ask = Client(tmp_path, **good)
    failure = ask.envelope("views", run="bad")
    assert failure["status"] == -1 and file.name in failure["msg"]
    assert len(ask("runs")) == 2 and ask("kernel/pie", topk=0)["events"]
    file.write_bytes(formats.paddle_job())
    assert ask("runs") and ask("views", run="bad") == ask("views")


@pytest.mark.parametrize(
    ("route", "params", "named"),
    [
        ("operator/pie", {}, "topk"),
        ("kernel/pie", {"topk": "1.5"}, "topk"),
        ("kernel/pie", {"topk": "\ud800"}, "topk"),
        ("overview/model_perspective_perstep", {}, "device_type"),
        ("operator/stack_table", {}, "op_name"),
        ("distributed/histogram", {}, "step"),
    ],
)
def test_a_bad_parameter_is_named(tmp_path, caplog, route, params, named):
    failure = client_of(tmp_path, formats.paddle_job()).envelope(route, **params)
    assert (failure["status"], failure["data"]) == (-1, None) and named in failure["msg"]
    assert not caplog.records
