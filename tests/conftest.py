import functools
import itertools
import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import steplens
from steplens.cli import parser as cli_parser
from steplens.cli.main import main
from tests import machine, traces

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Before JAX is imported, or it would look for accelerators and their cloud services.
os.environ["JAX_PLATFORMS"] = "cpu"

# With a test on each core, a library's idle threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Hundreds of child processes would otherwise each compile what they import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A shell's background job ignores Ctrl+C, and so would the processes that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--install", action="store_true", help="also build and install the package")
    parser.addoption("--slow", action="store_true", help="also run the long sweeps and real jobs")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """One more than there are cores, since many tests wait for a job. One file needs none."""
    if len(config.args) == 1 and ".py" in config.args[0]:
        return 0
    return min(os.cpu_count() + 1, 8)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("install") and not item.config.getoption("--install"):
        pytest.skip("builds and installs the package; pass --install")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("a long sweep or real job; pass --slow")


@pytest.fixture(autouse=True, scope="session")
def one_parser():
    """Building the parser would be a quarter of each of thousands of commands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cli_parser, "build_parser", functools.cache(cli_parser.build_parser))
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STEPLENS_CACHE", str(folder))
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("STEPLENS_RULES", "STEPLENS_SCANNER", "STEPLENS_CACHE_GB", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def shared():
    if not (SHARED / "corpus").is_dir():
        pytest.skip("the real traces in ../shared are absent")
    return SHARED


@pytest.fixture
def native():
    return pytest.importorskip("steplens.core._native", reason="built without a compiler")


@pytest.fixture(params=["native", "python"])
def scanner(request, monkeypatch):
    if request.param == "native":
        request.getfixturevalue("native")
    monkeypatch.setenv("STEPLENS_SCANNER", request.param)


@pytest.fixture
def open_bytes(tmp_path):
    names = itertools.count()

    def opened(data):
        path = tmp_path / f"trace{next(names)}.json"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return steplens.open(path)

    return opened


@pytest.fixture
def open_events(open_bytes):
    return lambda events, **header: open_bytes(traces.text(events, **header))


@pytest.fixture
def training_file(tmp_path):
    return traces.write(tmp_path / "traces" / "rank0.json", traces.training(), rank=0)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def refusal(self):
        """The one line of a clean failure."""
        assert (self.code, self.out, self.err.count("\n")) == (2, "", 1), self
        return self.err


@pytest.fixture
def cli(capsys):
    return lambda *arguments: Outcome(main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def open_ranks(tmp_path):
    """Opens the traces of one simulated rank, or of a list of them."""
    names = itertools.count()

    def opened(ranks, **options):
        ranks = ranks if isinstance(ranks, list) else [ranks]
        return steplens.open(machine.write_job(tmp_path / f"job{next(names)}", ranks, **options))

    return opened


@pytest.fixture
def findings(open_ranks):
    """Those of some simulated ranks, by kind, the largest first."""
    return lambda ranks, **options: traces.findings_of(open_ranks(ranks, **options))
