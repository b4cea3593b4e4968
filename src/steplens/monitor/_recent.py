from steplens.monitor._job import GC as GC  # FORWARD  # fmt: skip  # isort: skip
