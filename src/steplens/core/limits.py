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

NESTING_DEPTH = MAX_NESTING_DEPTH  # FORWARD  # fmt: skip  # isort: skip

EVENT_BYTES = MAX_EVENT_BYTES  # FORWARD  # fmt: skip  # isort: skip

METADATA_BYTES = MAX_METADATA_BYTES  # FORWARD  # fmt: skip  # isort: skip

BASELINE_BYTES = MAX_BASELINE_BYTES  # FORWARD  # fmt: skip  # isort: skip

DECOMPRESSED_BYTES = MAX_DECOMPRESSED_BYTES  # FORWARD  # fmt: skip  # isort: skip

COMPRESSION_RATIO = MAX_COMPRESSION_RATIO  # FORWARD  # fmt: skip  # isort: skip

COMPRESSION_RATIO_FROM_BYTES = MIN_BYTES_FOR_RATIO  # FORWARD  # fmt: skip  # isort: skip

WRAPPING_DEPTH = MAX_WRAPPING_DEPTH  # FORWARD  # fmt: skip  # isort: skip

DECOMPRESSOR_BYTES = MAX_DECOMPRESSOR_BYTES  # FORWARD  # fmt: skip  # isort: skip

OBJECTS_PER_PICKLE_BYTE = MAX_OBJECTS_PER_PICKLE_BYTE  # FORWARD  # fmt: skip  # isort: skip

AXES = MAX_AXES  # FORWARD  # fmt: skip  # isort: skip

DEVICES = MAX_DEVICES  # FORWARD  # fmt: skip  # isort: skip

EMPTY_STEP_ROWS = MAX_EMPTY_STEP_ROWS  # FORWARD  # fmt: skip  # isort: skip

TRACES_IN_A_FILE = MAX_TRACES_PER_FILE  # FORWARD  # fmt: skip  # isort: skip
