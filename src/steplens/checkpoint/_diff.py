from steplens.checkpoint.comparison import run_diff as run  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
from steplens.checkpoint.comparison import DiffOptions as Rules  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
from steplens.checkpoint.comparison import EntryDiff as Difference  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip

__all__ = ["run", "Rules", "Difference"]  # FORWARD  # noqa: RUF100, RUF022
