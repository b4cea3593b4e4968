"""Changes a pickle without loading it: any value on its stack can be swapped for another."""

import pickle
import pickletools
from typing import Any

from fuzz.mutation.values import RandomValues

_KEEPS_THE_TOP = {"MEMOIZE", "BINPUT", "LONG_BINPUT"}
_ONLY_IN_PICKLES = [(), (1,), ("a", "b"), b"", b"\xff", "\ud800", {1: 2}, {(): 1}, 10**5000]


def opcodes(data: bytes, values: RandomValues) -> bytes | None:
    if not data.startswith(b"\x80"):
        return None
    # PyTorch's oldest files hold several pickles in a row.
    found = []
    end = 0
    try:
        while data.startswith(b"\x80", end):
            found += [(op, arg, end + at) for op, arg, at in pickletools.genops(data[end:])]
            end = found[-1][2] + 1
    except ValueError:
        if not found:
            return None
    ends = [at for _, _, at in found[1:]] + [end]
    pieces = [b"" if o.name == "FRAME" else data[a:b] for (o, _, a), b in zip(found, ends)]  # noqa: B905
    rng = values.rng
    pushing = [
        at for at, (op, _, _) in enumerate(found) if op.stack_after and op.name != "MARK"
    ] or [0]
    at = rng.choice(pushing)
    action = rng.random()
    op, old, _ = found[at]
    if action < 0.7:
        is_atom = not op.stack_before and "GET" not in op.name and op.name not in _KEEPS_THE_TOP
        new = values.value(old if is_atom and isinstance(old, int | float | str) else None)
        new = rng.choice(_ONLY_IN_PICKLES) if action < 0.08 else new
        pieces[at] = _push_opcodes(new) if is_atom else pieces[at] + pickle.POP + _push_opcodes(new)
    elif action < 0.85:
        # Another object of the pickle, which may be one that holds this place.
        kept = sum(op.name in _KEEPS_THE_TOP for op, _, _ in found[:at])
        pieces[at] += pickle.POP + pickle.LONG_BINGET + rng.randint(0, kept).to_bytes(4, "little")
    elif action < 0.9:
        pieces[at] += rng.choice([pickle.TUPLE1, pickle.TUPLE1 * 3000, pickle.DUP + pickle.TUPLE2])
    else:
        pieces[at] = rng.choice([b"", pieces[at] * 2, rng.choice(pieces)])
    return b"".join(pieces) + data[end:]


def _push_opcodes(value: Any) -> bytes:
    # Optimised, it leaves the memo alone. Without PROTO and STOP, it fits anywhere.
    return pickletools.optimize(pickle.dumps(value, 3))[2:-1]
