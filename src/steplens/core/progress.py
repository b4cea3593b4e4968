"""How long work reports to whoever is watching."""


class Progress:
    """Reports to nobody. The terminal's bar overrides these; any thread may call them."""

    def begin(self, activity: str, total: int) -> None:
        """Starts a stage of `total` units."""

    def advance(self, units: int) -> None:
        """Counts units of the current stage as done."""
