from steplens.analysis.replay.model import retime as retime  # FORWARD  # fmt: skip  # isort: skip
