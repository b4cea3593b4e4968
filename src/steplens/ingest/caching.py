import sys, steplens.ingest.parse.cached as _new; sys.modules[__name__] = _new  # FORWARD  # noqa  # fmt: skip  # isort: skip
