"""The reader for Nsight Systems' SQLite exports, and for its reports if `nsys` is installed."""
