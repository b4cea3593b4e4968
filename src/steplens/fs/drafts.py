"""Tokens that name unfinished work. Each identifies its writer, so leftovers can be recognised."""

import os
import re
import secrets
from functools import lru_cache

from steplens.core.processes import Process

PARTIAL_SUFFIX = ".partial"
TOKEN_PATTERN = r"[0-9a-f]{8}_\d{1,10}_\d{1,20}_[0-9a-f]{8}"
# A writer on another machine cannot be seen, so its draft must lie untouched for this long.
MAX_IDLE_S = 24 * 3600

_active: set[str] = set()
# Cached by pid, because a fork changes it.
_own_process = lru_cache(maxsize=1)(Process.of)


def new_token() -> str:
    """Returns a token that no other writer has. It counts as in use until `release`."""
    process = _own_process(os.getpid())
    token = f"{process.machine}_{process.pid}_{process.started}_{secrets.token_hex(4)}"
    _active.add(token)
    return token


def release(token: str) -> None:
    _active.discard(token)


def is_in_use(token: str) -> bool | None:
    """Whether its writer is still at work, or None if that cannot be seen from this machine."""
    if not re.fullmatch(TOKEN_PATTERN, token):
        return None
    machine, pid, started, _ = token.split("_")
    process = Process(machine, int(pid), int(started))
    state = process.state()
    if state is None:
        return None
    if process.pid == os.getpid():
        return token in _active
    return state != "gone"
