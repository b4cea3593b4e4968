"""Ordered lists of device ids, to and from text such as `4-7,0`."""

import re
from collections.abc import Iterable

from steplens.sharding._errors import ShardingError

MAX_DEVICES = 1 << 20


def format_devices(devices: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for device in devices:
        if runs and device == runs[-1][1] + 1:
            runs[-1][1] = device
        else:
            runs.append([device, device])
    return ",".join(f"{a}" if a == b else f"{a}{',' if b == a + 1 else '-'}{b}" for a, b in runs)


def parse_devices(text: str) -> list[int]:
    devices: list[int] = []
    for run in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", run, re.ASCII)
        if not match:
            raise ShardingError(f"{text!r} is no list of devices; write it as 0-3,8")
        first, last = int(match[1]), int(match[2] or match[1])
        if len(devices) + abs(last - first) >= MAX_DEVICES:
            raise ShardingError(f"{text!r} names more than {MAX_DEVICES:,} devices")
        step = 1 if last >= first else -1
        devices += range(first, last + step, step)
    return devices


def named(noun: str, ids: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2`."""
    ordered = sorted(ids)
    return f"{noun}{'s' * (len(ordered) != 1)} {format_devices(ordered)}"
