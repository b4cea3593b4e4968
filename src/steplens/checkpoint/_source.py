from steplens.checkpoint.source import CheckpointSource as Source  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.checkpoint.source import Loss as Loss  # FORWARD  # noqa  # fmt: skip  # isort: skip
__all__ = ["Source", "Loss"]  # FORWARD  # noqa
