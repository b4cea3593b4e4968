"""Bounds on input. Each lies far above anything that a profiler writes."""

MB = 1 << 20

MAX_NESTING_DEPTH = 64
MAX_EVENT_BYTES = 16 * MB
MAX_METADATA_BYTES = 64 * MB
MAX_BASELINE_BYTES = 16 * MB
MAX_DECOMPRESSED_BYTES = 256 * 1024 * MB
# Real traces compress 10 to 30 times. The ratio is only checked once the output is large.
MAX_COMPRESSION_RATIO = 500
MIN_BYTES_FOR_RATIO = 128 * MB
MAX_WRAPPING_DEPTH = 4
# `xz -9` needs 65 MiB.
MAX_DECOMPRESSOR_BYTES = 1024 * MB
# A few bytes of pickle can share one list so often that walking it would never end.
MAX_OBJECTS_PER_PICKLE_BYTE = 32
MAX_AXES = 64
MAX_DEVICES = 4096
# Each device has a row for each step, whether or not it has any event in it.
MAX_EMPTY_STEP_ROWS = 100_000
# Concatenated or merged traces each cost some milliseconds, however small they are.
MAX_TRACES_PER_FILE = 16_384
