"""Runs the tests of what is loaded into a job on old and new versions, each in its own environment.

    python scripts/check_versions.py                      # one after the other, up to 7 GB each
    python scripts/check_versions.py torch-2.4 --folder ~/steplens-environments
    python scripts/check_versions.py torch-2.4 --quick --conda

Each environment first gets its framework and NumPy, as a user's container would have them. Then
pip installs this checkout with its extra, which must leave both alone. The tests run against that
install. It needs each Python on the path or in pyenv, or else `--conda` and micromamba.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Environment(NamedTuple):
    python: str
    framework: str
    version: str
    """Empty for the newest that the installer offers, as is `numpy`."""
    numpy: str


ENVIRONMENTS = {
    "torch-2.4": Environment("3.10", "torch", "2.4.0", "1.24.4"),
    "torch-2.8": Environment("3.12", "torch", "2.8.0", "1.26.4"),
    "torch-newest": Environment("3.13", "torch", "", ""),
    "jax-0.6": Environment("3.10", "jax", "0.6.2", "1.26.4"),
    "jax-newest": Environment("3.13", "jax", "", ""),
}
TEST_TOOLS = ["pytest", "pytest-xdist", "hypothesis"]
MORE_TEST_TOOLS = ["httpx", "nvidia-ml-py", "prometheus-client", "safetensors"]
# Tests that need the other framework skip themselves.
LIVE_TESTS = [
    "tests/core/test_versions.py",
    "tests/doctor",
    "tests/record",
    "tests/monitor",
    "tests/sharding",
    "tests/checkpoint/test_jax_job.py",
    "tests/checkpoint/test_state.py",
    "tests/checkpoint/test_torch_files.py",
    "tests/checkpoint/test_torch_job.py",
    "tests/checkpoint/test_weight_sync.py",
    "tests/cluster/test_calibration.py",
    "tests/cluster/test_jax_workloads.py",
    "tests/cluster/test_torch_patches.py",
    "tests/cluster/test_torch_workloads.py",
]
# None of them profiles, which conda-forge's PyTorch 2.4 cannot.
QUICK_TESTS = [
    "tests/core/test_versions.py",
    "tests/sharding/test_nccl.py",
    "tests/sharding/test_torch_training.py",
    "tests/checkpoint/test_torch_job.py",
    "tests/cluster/test_torch_patches.py",
]
# The environments must see neither this checkout's sources nor another Python's packages.
VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
VARIABLES |= {"JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}


def run(*command):
    done = subprocess.run(command, env=VARIABLES, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    return found[0] or sys.exit(f"python{version} is not on the path; install it, or pass --conda")


def create(folder, wanted, installer):
    """Makes the environment as a container would have it, without steplens."""
    versions = {wanted.framework: wanted.version, "numpy": wanted.numpy}
    if installer == "conda":
        builds = {"torch": "pytorch={}=cpu*"}
        specs = [builds.get(n, n + "={}").format(version or "*") for n, version in versions.items()]
        base = [f"python={wanted.python}", "pip"]
        run("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", *base, *specs)
        return
    run(find_python(wanted.python), "-m", "venv", folder)
    specs = [f"{name}=={version}" if version else name for name, version in versions.items()]
    add_packages(folder / "bin" / "python", installer, *specs)


def add_packages(python, installer, *specs):
    if installer == "uv":
        run("uv", "pip", "install", "--python", python, *specs)
    else:
        run(python, "-m", "pip", "install", "--no-compile", *specs)


def versions_in(python, *names):
    code = "import json, sys, importlib.metadata as m; print(json.dumps([*map(m.version, {})]))"
    return dict(zip(names, json.loads(run(python, "-c", code.format(names))), strict=True))


def install(python, installer, framework, tools):
    """Installs a copy of the checkout, so that no build is left in it or taken from it."""
    with tempfile.TemporaryDirectory() as copy:
        built = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
        shutil.copytree(ROOT / "src", Path(copy, "src"), ignore=built)
        for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, copy)
        add_packages(python, installer, f"{copy}[{framework}]", *tools)


def check(name, folder, options, pytest_options):
    """Returns whether all went well, and a line that says what ran."""
    wanted = ENVIRONMENTS[name]
    python = folder / name / "bin" / "python"
    started = time.monotonic()
    if not python.exists():
        create(folder / name, wanted, options.installer)
    before = versions_in(python, wanted.framework, "numpy")
    tools = TEST_TOOLS + ([] if options.quick else MORE_TEST_TOOLS)
    install(python, options.installer, wanted.framework, tools)
    if (after := versions_in(python, *before)) != before:
        return False, f"{name}: installing steplens changed {before} to {after}"
    tests = QUICK_TESTS if options.quick else [*LIVE_TESTS, "--slow"]
    variables = VARIABLES | {"PATH": f"{python.parent}{os.pathsep}{VARIABLES['PATH']}"}
    command = [python, "-m", "pytest", "-q", *tests, *pytest_options]
    has_passed = subprocess.run(command, cwd=ROOT, env=variables).returncode == 0
    found = [run(python, "--version").strip(), *(f"{n} {version}" for n, version in after.items())]
    outcome = "passed" if has_passed else "FAILED"
    return (
        has_passed,
        f"{name}: {outcome} in {time.monotonic() - started:.0f} s; {', '.join(found)}",
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="What follows `--` goes to pytest.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ENVIRONMENTS)}; by default all")
    parser.add_argument("--folder", type=Path, help="keep the environments here, and reuse them")
    parser.add_argument("--quick", action="store_true", help="run only a few PyTorch tests")
    for installer, effect in [
        ("conda", "take the framework from conda-forge's small CPU builds"),
        ("uv", "install with uv in place of pip"),
    ]:
        choice = {"action": "store_const", "dest": "installer", "const": installer}
        parser.add_argument(f"--{installer}", help=effect, **choice)
    arguments = [*sys.argv[1:], "--"]
    options = parser.parse_args(arguments[: arguments.index("--")])
    if unknown := set(options.names) - ENVIRONMENTS.keys():
        parser.error(f"{min(unknown)} is no environment; use {', '.join(ENVIRONMENTS)}")
    results = []
    for name in options.names or ENVIRONMENTS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.folder or Path(scratch)).resolve()
            results.append(check(name, folder, options, arguments[arguments.index("--") + 1 : -1]))
    print(*(line for _, line in results), sep="\n")
    return 0 if all(has_passed for has_passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
