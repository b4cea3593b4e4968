"""Every link on every page, for a run of each format, leads to the thing that it names."""

import pytest

import steplens
from steplens.web.pages import links
from tests import formats, traces
from tests.graphs import engine
from tests.machine import write_job
from tests.monitor.folders import write_rank
from tests.readers.test_tpu import LAYER, core
from tests.web import runs
from tests.web.conftest import hostile
from tests.web.crawl import Crawl

FILES = formats.TIMELINES | formats.KERNEL_LISTS | formats.DUMPS
FOLDERS = {
    "saved": lambda path: steplens.open(traces.DEMO, rank=2).export(path, steps=4),
    "experts": lambda path: write_job(path, runs.mixture()),
    "tpu": lambda path: (path.mkdir(), (path / "tpu.xplane.pb").write_bytes(core(LAYER))),
    "server": lambda path: traces.write(path / "server.json", runs.server()),
    "graphs": lambda path: engine.serve(path, [2, 4], [2, 4, 4]),
    "hostile": lambda path: traces.write(path / "rank0.json", hostile()),
    "monitor": lambda path: write_rank(path, 0, 1),
}
# Some of each format's links that a page once lacked, or that led elsewhere.
EXPECTED = {
    "xplane": {"operators, Operators", "kernels, Kernels", "breakdown, Each kernel"},
    "experts": {
        "distributed, Collectives",
        "kernels, Ops against the peaks",
        "overview, Worth fixing",
    },
    "server": {"serving, Step time against batch size", "serving, Prefill and decode along time"},
    "graphs": {"operators, Operators", "operators, Regions"},
    "hostile": {"operators, Modules", "memory, Alive", "sql, Result"},
}


@pytest.mark.parametrize("name", [*FILES, *FOLDERS])
def test_no_link_is_dead_or_opens_something_else(name, tmp_path):
    if name in FILES:
        (tmp_path / "run").mkdir()
        (tmp_path / "run/trace").write_bytes(FILES[name]())
    else:
        FOLDERS[name](tmp_path / "run")
    crawl = Crawl(tmp_path / "run", max_rows=3 if name == "saved" else None)
    assert crawl.run(".") == []
    assert crawl.followed.keys() >= EXPECTED.get(name, set())
    assert crawl.followed.total() > 10 or name in ("monitor", *formats.DUMPS)


def test_nor_in_a_comparison(logs):
    crawl = Crawl(logs / "pair")
    assert crawl.run("new", old="old") == [] and crawl.followed["compare, Causes"]


@pytest.mark.parametrize("run", ["corpus/jax-fused-attention", "corpus/vllm-graphs"])
@pytest.mark.slow
def test_nor_among_the_first_of_real_runs(shared, run):
    assert Crawl(shared / run, max_rows=2).run(".") == []


def test_the_crawl_would_notice(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "op", lambda row: links.events(op=row["name"]))
    monkeypatch.setattr(links, "collective", lambda row: links.events(collective="all_reduce"))
    monkeypatch.setattr(links, "region", lambda row: links.events(region=row["name"]))
    faults = " ".join(Crawl(write_job(tmp_path, runs.mixture())).run("."))
    assert all(f"{title}, {{" in faults for title in ("Operators", "Collectives", "Regions"))
