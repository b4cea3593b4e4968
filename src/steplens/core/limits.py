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
# `xz -9` needs 65 MiB.
DECOMPRESSOR_BYTES = 1024 * MB
# A few bytes of pickle can share one list so often that walking it would never end.
OBJECTS_PER_PICKLE_BYTE = 32
AXES = 64
DEVICES = 4096
# Each device has a row for each step, whether or not it has any event in it.
EMPTY_STEP_ROWS = 100_000
# Joined or merged. Each costs some milliseconds, however small it is.
TRACES_IN_A_FILE = 16_384
