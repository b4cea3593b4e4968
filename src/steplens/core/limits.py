"""Bounds on input. Each lies far above anything that a profiler writes."""

MB = 1 << 20

NESTING_DEPTH = 64
EVENT_BYTES = 16 * MB
METADATA_BYTES = 64 * MB
BASELINE_BYTES = 16 * MB
DECOMPRESSED_BYTES = 256 * 1024 * MB
# Real traces compress 10 to 30 times. The ratio is only checked once the output is large.
COMPRESSION_RATIO = 500
COMPRESSION_RATIO_FROM_BYTES = 128 * MB
WRAPPING_DEPTH = 4
