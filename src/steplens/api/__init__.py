"""Each operation declared once; its command, JSON and CSV follow."""
