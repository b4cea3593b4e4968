from steplens.analysis.diagnose import KINDS as KINDS  # FORWARD  # fmt: skip  # isort: skip
