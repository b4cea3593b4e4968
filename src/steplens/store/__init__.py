"""The tables, the cache and saved runs."""
