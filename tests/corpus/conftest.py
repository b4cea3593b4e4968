import pytest

import steplens


@pytest.fixture(scope="session")
def corpus_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("corpus-cache")


@pytest.fixture
def corpus(shared, corpus_cache, monkeypatch):
    monkeypatch.setenv("STEPLENS_CACHE", str(corpus_cache))
    return lambda name, **options: steplens.open(shared / "corpus" / name, **options)
