"""Each way of installing, into an environment of its own, run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.traces import training, write

pytestmark = pytest.mark.install
ROOT = Path(__file__).resolve().parents[1]
LOCKED = ["-q", "-c", ROOT / "requirements.lock"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """What a clone would hold, with uncommitted changes, and nothing built."""
    copy = tmp_path / "checkout"
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).exists(), names.splitlines()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    return copy


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("env")
    venv.create(folder, with_pip=True)
    return folder / "bin"


@pytest.fixture
def installed(environment):
    """The first install brings the dependencies, and the others keep them."""

    def install(source, env=None):
        run(environment / "pip", "install", "--no-compile", *LOCKED, source, env=env)
        return environment / "steplens"

    yield install
    run(environment / "pip", "uninstall", "-y", "steplens")


def uses_native_scanner(steplens, tmp_path):
    """Runs the main job and the commands that need the other dependencies."""
    traces = write(tmp_path / "traces/rank0.json", training()).parent
    assert run(steplens, "demo", cwd=traces).startswith("Typical step")
    assert "57" in run(steplens, "sql", traces, "select count(*) from events", cwd=traces)
    run(steplens, "report", traces, "-o", tmp_path / "report.html", cwd=traces)
    answer = json.loads(run(steplens, traces, "--json", cwd=traces))
    assert answer["ranks"][0]["step_ns"] == 100_000
    return all(note["kind"] != "python_scanner" for note in answer["notes"])


def test_a_wheel(checkout, installed, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path / "dist", checkout)
    (wheel,) = (tmp_path / "dist").iterdir()
    assert "cp311-abi3" in wheel.name
    assert uses_native_scanner(installed(wheel), tmp_path)


def test_a_git_url(checkout, installed, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=checkout)
    assert uses_native_scanner(installed(f"git+{checkout.as_uri()}"), tmp_path)


def test_without_a_compiler(checkout, installed, tmp_path):
    env = os.environ | {"CC": str(tmp_path / "no-such-compiler")}
    assert not uses_native_scanner(installed(checkout, env), tmp_path)
