from steplens.checkpoint.conversion.job import ExecutionOptions as How  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.checkpoint.conversion.job import run_conversion as run  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.checkpoint.conversion.job import ConvertedEntry as Converted  # FORWARD  # noqa  # fmt: skip  # isort: skip
__all__ = ["How", "run", "Converted"]  # FORWARD  # noqa
