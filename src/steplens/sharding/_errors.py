"""Expected failures. Each is also the built-in error that TensorFlow raises in its place."""

from steplens.core.errors import SteplensError


class ShardingError(SteplensError, ValueError):
    """A mesh, layout, tensor or topology does not fit what was asked of it."""


class ShardingTypeError(SteplensError, TypeError):
    """An argument is the wrong kind of object."""


class DisagreementError(ShardingError):
    """Ranks that must make the same call made different ones. No data has moved."""


class PeerTimeoutError(SteplensError, TimeoutError):
    """Some ranks died or did not answer in time. `ranks` lists them."""

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


INPUT_ERRORS = (ShardingError, ShardingTypeError)
"""The errors that one rank's bad arguments cause, and that it passes on to the others."""
