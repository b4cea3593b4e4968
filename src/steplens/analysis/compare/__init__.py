"""What changed between two ledgers, and whether it is real."""
