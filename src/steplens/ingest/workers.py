import sys, steplens.ingest.parse.pool as _new; sys.modules[__name__] = _new  # FORWARD  # noqa  # fmt: skip  # isort: skip
