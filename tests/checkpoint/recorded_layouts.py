"""What other frameworks saved for small models whose logits they shared with transformers.

The scripts in benchmarks/conventions record the names, shapes and checksums with `--record`.
"""

import zlib
from pathlib import Path

import numpy as np

LAYOUTS = Path(__file__).with_name("layouts.json.xz")


def seeded_weight(name, shape):
    """Values that depend only on the name, and that bfloat16 holds exactly."""
    steps = np.random.RandomState(zlib.crc32(name.encode())).randint(-127, 128, shape)
    return (steps / (128 if len(shape) == 1 else 512)).astype(np.float32)
