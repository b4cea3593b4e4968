import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steplens
from steplens.analysis.sql import sql
from steplens.ingest import library
from steplens.ingest.library import list_runs
from steplens.readers.rules import TraceRules
from steplens.web.endpoints import all_endpoints
from tests import traces
from tests.test_public_surface import FIELDS
from tests.web.conftest import HOSTILE
from tests.web.serving import served


def get(url, **how):
    return httpx.get(url, trust_env=False, timeout=60, **how)


@pytest.mark.parametrize("command", FIELDS)
def test_a_route_says_what_its_command_does(api, cli, logs, command):
    for run in ("demo", "gpu"):
        assert (
            api(command, run=run, rank=0).json()
            == cli(command, logs / run, "--rank", 0, "--json").json
        )


def test_compare_and_csv(api, cli, logs):
    pair = (logs / "pair/old", logs / "pair/new")
    found = api("compare", old="pair/old", new="pair/new", by="kernel", fail_above="1%").json()
    assert found["rows"] == cli("compare", *pair, "--by", "kernel", "--json").json["rows"]
    assert found["gates"][0]["status"] == "failed"
    table = api("ops", run="hostile", format="csv")
    assert table.text == cli("ops", logs / "hostile", "--csv").out and "\"'=<img" in table.text
    assert "attachment" in table.headers["content-disposition"]


@pytest.mark.parametrize(
    ("path", "query", "status", "words"),
    [
        ("ops", {}, 400, "run is missing"),
        ("ops", {"run": "gpu", "by": "colour"}, 400, "name or type or shape"),
        ("ops", {"run": "gpu", "colour": "red"}, 400, "no parameter 'colour'"),
        ("ops", {"run": "gpu", "rank": "9"}, 400, "no rank 9"),
        ("ops", {"run": "gpu", "limit": "-1"}, 400, "limit"),
        ("path", {"run": "gpu", "speedup": "nan"}, 400, "speedup"),
        ("ops", {"run": "broken"}, 400, "rank0.json.gz"),
        ("ops", {"run": ""}, 404, "no run"),
        ("ops", {"run": "gpu/../demo"}, 404, "no run"),
        ("ops", {"run": str(traces.DEMO)}, 404, "no run"),
        ("compare", {"old": str(traces.DEMO), "new": "gpu"}, 404, "no run"),
        ("roofline", {"run": "gpu", "device": __file__}, 400, "no device is called"),
        (
            "sql",
            {"run": "gpu", "query": f"select * from read_text('{__file__}')"},
            400,
            "no access",
        ),
        ("export", {"run": "gpu", "output": "x.json"}, 404, "Not Found"),
        ("%2e%2e/static/%2e%2e/app.py", {}, 404, "Not Found"),
    ],
)
def test_bad_requests(api, path, query, status, words):
    answer = api(path, **query)
    assert (answer.status_code, words in answer.json()["error"]) == (status, True), answer.text
    assert api("steps", run="gpu").status_code == 200


def test_queries_have_budgets(api, logs):
    found = api("sql", run="gpu", query="select * from range(1000000000000)", limit=5).json()
    assert len(found["rows"]) == 5 and found["notes"][0]["kind"] == "rows_cut"
    endless = "select max(hash(range)) from range(1000000000000)"
    with pytest.raises(steplens.SteplensError, match=r"over 0\.2 s"):
        sql(steplens.open(logs / "gpu")._dataset, endless, 10, 0.2)


def test_only_this_machines_names_are_answered(base):
    for host, status in (
        ("localhost:1", 200),
        ("[::1]:80", 200),
        ("example.com", 403),
        ("127.0.0.1.example.com", 403),
    ):
        answer = get(base, headers={"host": host})
        assert answer.status_code == status
        assert "script-src 'self';" in answer.headers["content-security-policy"]


def test_a_token_and_a_prefix(logs, cache):
    token = "s3cret" * 4
    flags = ("--prefix", "/proxy/1/", "--no-browser")
    with served(logs, cache, *flags, env={"STEPLENS_TOKEN": token}, guarded=True) as link:
        base = link.removesuffix(f"?token={token}")
        assert base.endswith("/proxy/1/") and base != link
        for path in ("", "api/runs", "app/api/profiler/runs", "api/runs?token=wrong"):
            assert get(base + path).status_code == 401
        assert get(f"{base}api/runs", cookies=get(link).cookies).json()["rows"]
        bearer = {"authorization": f"Bearer {token}", "host": "node7"}
        assert get(f"{base}static/app.js", headers=bearer).status_code == 200


def test_any_other_address_gets_a_token(logs, monkeypatch, capsys):
    from steplens.web import server

    asked = []
    monkeypatch.setattr(server, "_listen", lambda *_: socket.create_server(("127.0.0.1", 0)))
    monkeypatch.setattr(server.uvicorn.Server, "run", lambda self, _: asked.append(self.config.app))
    server.serve(logs, "0.0.0.0", 0, "", [], False, None, no_browser=True)
    assert len(asked[0].token) >= 24 and f"?token={asked[0].token}" in capsys.readouterr().out


def test_refusals_to_start(cli, logs, base, monkeypatch):
    assert "check the path" in cli("serve", logs / "absent").refusal
    assert "choose another --port" in cli("serve", logs, "--port", httpx.URL(base).port).refusal
    assert "choose another --port" in cli("serve", logs, "--port", 99999).refusal
    assert "--no-token" in cli("serve", logs, "--host", "0.0.0.0", "--no-token").refusal
    monkeypatch.setenv("STEPLENS_TOKEN", "short")
    assert "too weak" in cli("serve", logs).refusal


def test_links_out_of_the_folder_are_followed_only_if_asked(tmp_path, logs, cache):
    traces.write(tmp_path / "own/rank0.json", traces.training())
    (tmp_path / "linked").symlink_to(logs / "gpu")
    with served(tmp_path, cache) as base:
        assert "--follow-links" in get(f"{base}api/steps?run=linked").json()["error"]
        assert get(f"{base}api/steps?run=own").status_code == 200
    assert library.Library(tmp_path, TraceRules.load(), follow_links=True).dataset("linked").parts


def test_what_counts_as_a_run(tmp_path):
    for name, rank in (
        ("job/node0/a.json", 0),
        ("job/node1/a.json", 1),
        ("x/1/a.json", 0),
        ("x/2/a.json", 0),
    ):
        traces.write(
            tmp_path / name, traces.training(), rank=rank, world_size=2, baseTimeNanoseconds=10**18
        )
    for name in ("mixed/h100.json", "mixed/a100.json"):
        traces.write(tmp_path / name, traces.training())
    (tmp_path / "job/notes.txt").write_text("hello")
    steplens.open(tmp_path / "job").export(tmp_path / "saved")
    assert [(run.name, len(run.files)) for run in list_runs(tmp_path, False)] == [
        *(("job", 2), ("mixed", 2), ("mixed/a100.json", 1), ("mixed/h100.json", 1)),
        *(("saved", 1), ("x/1", 1), ("x/2", 1)),
    ]


def test_a_run_is_read_once_and_again_when_it_changes(tmp_path, monkeypatch):
    traces.write(tmp_path / "a/rank0.json", traces.training(), rank=0)
    reads, load = [], library.load
    monkeypatch.setattr(library, "load", lambda *a: (reads.append(1), time.sleep(0.2), load(*a))[2])
    runs = library.Library(tmp_path, TraceRules.load())
    with ThreadPoolExecutor(20) as pool:
        assert len(set(map(id, pool.map(runs.dataset, ["a"] * 20)))) == len(reads) == 1
    traces.write(tmp_path / "a/rank1.json", traces.training(), rank=1)
    runs.runs(refresh=True)
    assert runs.dataset("a").ranks == [0, 1]


def test_a_program_sees_new_files_without_asking_for_the_list(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_FRESH_SECONDS", 0)
    runs = library.Library(tmp_path, TraceRules.load())
    (route,) = (each for each in all_endpoints() if each.path == "idle")
    for rank in range(2):
        traces.write(tmp_path / f"a/rank{rank}.json", traces.training(), rank=rank)
        rows = json.loads(route.reply(runs, run="a").body)["rows"]
        assert [row["rank"] for row in rows] == list(range(rank + 1))
    assert list(runs.progress) == [runs.find("a")]


def test_a_broken_run_whose_name_is_not_utf8_is_still_listed(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    (folder / "rank0.json.gz").write_bytes(b"\x1f\x8b not really")
    os.utime(folder / "rank0.json.gz", (1e9, 1e9))
    runs = library.Library(tmp_path, TraceRules.load())
    with pytest.raises(steplens.SteplensError):
        runs.dataset("caf?")
    (route,) = (each for each in all_endpoints() if each.path == "runs")
    (row,) = json.loads(route.reply(runs).body)["rows"]
    assert (row["name"], row["state"]) == ("caf?", "failed") and "rank0" in row["error"]
    assert " ".join(row) == "name files bytes modified_ns state read_share error monitored version"


def test_visualdls_routes(base):
    runs = get(f"{base}app/api/profiler/runs").json()["data"]
    query = {"run": next(run for run in runs if run.endswith("gpu")), "worker": "rank0", "span": 0}
    answer = httpx.post(f"{base}app/api/profiler/trace", params=query, trust_env=False)
    assert answer.headers["content-encoding"] == "gzip" and answer.json()["data"]["traceEvents"]
    assert get(f"{base}app/api/profiler/nothing").json() == {
        "status": 1,
        "msg": "api not found",
        "data": None,
    }


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(base, tmp_path):
    (tmp_path / "schemathesis.toml").write_text('[parameters]\nrun = "gpu"\n')
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{base}api/openapi.json"]
    command += ["--url", f"{base}api", "--checks", "not_a_server_error,response_schema_conformance"]
    command += ["--max-examples", "20", "--seed", "1", "--phases", "coverage,fuzzing"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


ODD = [
    "",
    "0",
    "1",
    "-1",
    "9" * 18,
    "-" + "9" * 18,
    "0:1:0-0",
    "0:0:0-0,0:3:0-1",
    "0:9:0-99",
    "gpu",
    HOSTILE,
    "\0",
    "0:0",
]


@settings(max_examples=400)
@given(st.sampled_from([each for each in all_endpoints() if not each.is_public]), st.data())
def test_nor_do_odd_values_for_the_pages_own_routes(api, endpoint, data):
    query = {"run": data.draw(st.sampled_from(["gpu", "demo"]))}
    for parameter in endpoint.parameters[1:]:
        if parameter.is_required or data.draw(st.booleans()):
            usable = ODD[1:6] if parameter.type is int else ODD
            query[parameter.name] = data.draw(st.sampled_from(usable))
    assert api(endpoint.path, **query).status_code in (200, 400, 404)
