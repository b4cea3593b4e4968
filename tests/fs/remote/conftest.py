import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from steplens.fs import failures
from tests.fs.remote import s3

_numbers = itertools.count()


@pytest.fixture(scope="session")
def object_store(tmp_path_factory):
    pytest.importorskip("s3fs")
    folder = tmp_path_factory.mktemp("buckets")
    with s3.s3_server(folder) as ports, s3.serving(s3.Proxy(folder, *ports)) as proxy:
        yield folder, proxy


@dataclass
class Bucket:
    folder: Path
    """What is written here is in the bucket."""
    url: str
    proxy: s3.Proxy


@pytest.fixture
def bucket(object_store, tmp_path_factory, monkeypatch):
    root, proxy = object_store
    (folder := root / f"bucket{next(_numbers)}").mkdir()
    for name, value in s3.environment(proxy.endpoint).items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(failures, "_FIRST_PAUSE_S", 0.001)
    # A conversion to a URL is locked there, and another run of the tests has the same URLs.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    proxy.reset()
    proxy.refresh()
    return Bucket(folder, f"s3://{folder.name}", proxy)
