"""`Run`, `open`, and the operations. Each is declared once; its command, JSON and CSV follow."""
