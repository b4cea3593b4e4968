"""The import rules that import-linter has no contract for."""

import ast
from pathlib import Path

import pytest

import steplens

SOURCE = Path(steplens.__file__).parent
PACKAGES = sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))


def imported_by(package):
    for path in (SOURCE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_no_package_imports_what_is_private_to_another(package):
    # The C extension holds the hot loops of several packages.
    allowed = (f"steplens.{package}.", "steplens.core._native", "steplens.__version__")
    ours = {name for name in imported_by(package) if name.startswith("steplens.")}
    assert not {name for name in ours if "._" in name and not name.startswith(allowed)}


@pytest.mark.parametrize("package", ["analysis", "checkpoint", "views"])
def test_only_the_tables_connect_these_to_the_readers(package):
    assert not [name for name in imported_by(package) if name.startswith("steplens.readers")]
