"""Other tools' interfaces, served from the same tables."""
