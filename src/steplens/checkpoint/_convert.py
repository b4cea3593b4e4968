from steplens.checkpoint.conversion.job import ExecutionOptions as How  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
from steplens.checkpoint.conversion.job import run_conversion as run  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
from steplens.checkpoint.conversion.job import ConvertedEntry as Converted  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip

__all__ = ["How", "run", "Converted"]  # FORWARD  # noqa: RUF100, RUF022
