"""The interface through which long work reports its progress."""


class Progress:
    """Ignores all reports. The terminal's bar overrides the methods, which any thread may call."""

    def begin(self, activity: str, total: int) -> None:
        """Starts a stage of `total` units."""

    def advance(self, units: int) -> None:
        """Counts units of the current stage as done."""
