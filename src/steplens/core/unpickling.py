"""Reads a pickle as data. Nothing that it names is imported or called, but for plain containers."""

import gc
import pickle
from collections import OrderedDict
from typing import IO, Any

from steplens.core.errors import SteplensError

_ALLOWED = {
    ("collections", "OrderedDict"): OrderedDict,
    **{(module, t.__name__): t for module in ("builtins", "__builtin__") for t in (set, frozenset)},
}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise SteplensError(
                f"it is a pickle that would call {module[:80]}.{name[:80]}, so it was refused and "
                "nothing was run; pass a file as PyTorch wrote it"
            )
        return _ALLOWED[module, name]


def load_data(file: IO[bytes]) -> object:
    # The collector would walk the growing result again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _DataOnly(file).load()
    except SteplensError:
        raise
    except Exception:  # A damaged pickle can raise nearly anything.
        raise SteplensError("it is a pickle that is cut short or damaged; copy it again") from None
    finally:
        if was_collecting:
            gc.enable()
