import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import steplens
from steplens.core.patterns import _LazyRegex
from steplens.core.versions import FRAMEWORKS, loads_toml, python_command, unsupported_reason

ROOT = Path(__file__).resolve().parents[2]
# Nothing but the version of an old framework may be touched before the refusal.
REFUSALS = """
import sys, types
import numpy
from steplens import SteplensError, checkpoint, cluster, sharding

for name, version in (("torch", "2.3.1+cu121"), ("jax", "0.4.35")):
    module = sys.modules[name] = types.ModuleType(name)
    module.__version__, module.__spec__ = version, numpy.__spec__
    module.Tensor = module.Array = module.ShapeDtypeStruct = type(name, (), {})
    for call in (
        lambda: sharding.initialize_system(name),
        lambda: checkpoint.save(sys.argv[1], {"w": module.Tensor()}),
        lambda: getattr(cluster.Workload, f"from_{name}")(print).ops,
    ):
        try:
            call()
        except SteplensError as error:
            print(error)
checkpoint.save(sys.argv[1], {"w": numpy.ones(2), "step": 3})
"""


@pytest.mark.parametrize(
    ("version", "is_refused"),
    [
        ("1.13.1", True),
        ("2.3.1+cu121", True),
        ("2.4.0a0+3bcc3cddb5.nv24.07", False),
        ("2.10.0", False),
        ("9.0.0.dev20300101", False),
        ("unknown", False),
    ],
)
def test_only_an_older_version_is_refused(monkeypatch, version, is_refused):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
    assert (unsupported_reason("torch") is not None) == is_refused


def test_an_old_framework_gets_one_line_and_only_where_it_is_used(tmp_path):
    command = [sys.executable, "-c", REFUSALS, tmp_path / "saved"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    expected = ["PyTorch 2.3.1+cu121 is too old; steplens needs PyTorch 2.4 or later"] * 3
    expected += ["JAX 0.4.35 is too old; steplens needs JAX 0.6.2 or later"] * 3
    assert all(words in line for words, line in zip(expected, lines, strict=True))
    assert (tmp_path / "saved" / ".metadata").exists()


def test_the_extras_and_the_docs_state_the_same_ranges():
    extras = loads_toml((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    page = (ROOT / "docs" / "limits.md").read_text("utf-8")
    for name, supported in FRAMEWORKS.items():
        oldest, newest = (".".join(map(str, version)) for version in supported[1:])
        assert extras[name][0].startswith(f"{name}>={oldest}")
        assert f"| {supported.title} | {oldest} | {newest} |" in page


def test_a_child_process_imports_nothing_from_the_working_folder(tmp_path):
    (tmp_path / "colorsys.py").write_text("raise SystemExit(3)")
    assert subprocess.run([sys.executable, "-c", "import colorsys"], cwd=tmp_path).returncode == 3
    subprocess.run(python_command(sys.executable, "import colorsys"), cwd=tmp_path, check=True)


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="for the oldest Python")
def test_every_module_imports_and_its_patterns_compile():
    names = [module.name for module in pkgutil.walk_packages(steplens.__path__, "steplens.", len)]
    patterns = []
    for name in (name for name in names if not name.endswith("__main__")):
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            # An extra may be absent, but nothing of a newer Python's.
            assert error.name != "tomllib"
            continue
        patterns += [value for value in vars(module).values() if type(value) is _LazyRegex]
    assert patterns and all(pattern.groups >= 0 for pattern in patterns)
