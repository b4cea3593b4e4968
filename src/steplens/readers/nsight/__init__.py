"""Nsight Systems: its SQLite export, and reports by way of that."""
