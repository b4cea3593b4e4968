"""For tests that need more of a framework than its oldest supported version has."""

from contextlib import suppress
from importlib import metadata

import pytest

from steplens.core.versions import FRAMEWORKS, parse_version


def has(framework, version):
    """Whether that version or a later one is installed. Nothing is imported."""
    with suppress(metadata.PackageNotFoundError):
        return parse_version(metadata.version(framework)) >= parse_version(version)
    return False


def needs(framework, version, what):
    reason = f"{what} needs {FRAMEWORKS[framework].title} {version}"
    return pytest.mark.skipif(not has(framework, version), reason=reason)


def require(framework, version, what):
    """Like `needs`, from inside a test."""
    if not has(framework, version):
        pytest.skip(needs(framework, version, what).kwargs["reason"])
