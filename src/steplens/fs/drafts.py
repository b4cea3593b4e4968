from steplens.fs.disk import PARTIAL_SUFFIX as PARTIAL_SUFFIX  # FORWARD  # fmt: skip  # isort: skip
