import shutil

import httpx
import pytest

from tests import traces
from tests.analysis.compare.jobs import job
from tests.machine import write_job
from tests.web.runs import age, write_runs
from tests.web.serving import CHROMIUM, QUIET, Tab, served

HOSTILE = '=<img src=x onerror=alert(1)></script><a href="//x">@"\''


def with_memory():
    blocks = [(23, 1, 4000, 5000), (52, 2, 1000, 6000), (60, 1, -4000, 2000)]
    return [*traces.training(), *(traces.allocation(*block) for block in blocks)]


def hostile():
    known = ("aten::mm", "ampere_sgemm_128x64_nn", "nn.Module: Linear_0", "train.py(9): loop")
    return [e | {"name": HOSTILE} if e["name"] in known else e for e in with_memory()]


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    shutil.copytree(traces.DEMO, folder / "demo")
    traces.write(folder / "gpu/rank0.json", with_memory(), rank=0)
    traces.write(folder / "hostile/rank0.json", hostile(), rank=0)
    write_job(folder / "pair/old", [job()])
    write_job(folder / "pair/new", [job(mm=4000)])
    (folder / "broken").mkdir()
    (folder / "broken/rank0.json.gz").write_bytes(b"\x1f\x8b not really")
    return age(folder)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return write_runs(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def base(logs, tmp_path_factory):
    with served(logs, tmp_path_factory.mktemp("served")) as address:
        yield address


@pytest.fixture(scope="session")
def api(base):
    with httpx.Client(base_url=f"{base}api/", timeout=60, trust_env=False) as client:
        yield lambda path, **query: client.get(path, params=query)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium; run scripts/test-tools")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def tab_on(browser):
    """Any console error, or request to another place, fails the test."""
    tabs = []
    yield lambda address: tabs.append(Tab(browser, address)) or tabs[-1]
    for each in tabs:
        each.page.close()
    assert [problem for each in tabs for problem in each.problems] == []


@pytest.fixture
def tab(tab_on, base):
    return tab_on(base)
