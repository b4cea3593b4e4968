from steplens.checkpoint.verification import run_verification as run  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
from steplens.checkpoint.verification import Problem as Problem  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip

__all__ = ["run", "Problem"]  # FORWARD  # noqa: RUF100, RUF022
