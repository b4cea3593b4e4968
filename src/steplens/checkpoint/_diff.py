from steplens.checkpoint.comparison import run_diff as run  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.checkpoint.comparison import DiffOptions as Rules  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.checkpoint.comparison import EntryDiff as Difference  # FORWARD  # noqa  # fmt: skip  # isort: skip
__all__ = ["run", "Rules", "Difference"]  # FORWARD  # noqa
