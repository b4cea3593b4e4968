from steplens.checkpoint.verification import run_verification as run  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.checkpoint.verification import Problem as Problem  # FORWARD  # noqa  # fmt: skip  # isort: skip
__all__ = ["run", "Problem"]  # FORWARD  # noqa
