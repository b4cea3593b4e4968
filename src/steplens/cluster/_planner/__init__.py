"""A transformer's step from its config alone: its time, its memory, and the search for a layout."""
