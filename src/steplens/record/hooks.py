"""Hooks that observe a user's script without editing it."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from steplens.record.environment import log_errors


class CallCycle:
    """Counts steps from calls that repeat in a cycle, such as several optimizers in a row."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, None] = {}
        """The keys seen in this step. A repeated key means that the cycle has changed."""
        self._last: Hashable = None

    def record_call(self, key: Hashable) -> int:
        """Returns how many steps this call ends: 0, 1, or 2 when it reveals the cycle."""
        ended = 0
        if key in self._seen:
            self._last = next(reversed(self._seen))
            self._seen = {}
            ended = 1
        if key == self._last:
            self._seen.clear()
            return ended + 1
        self._seen[key] = None
        return ended


def patch(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function until `undo` closes. A later patch by someone else is left in place."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(wrapper))

    @undo.callback
    def restore() -> None:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


def before_calls(undo: ExitStack, owner: Any, name: str, observe: Callable[[], None]) -> None:
    """Calls `observe` before each call of a method."""
    original = getattr(owner, name)

    def observed(*args: Any, **kwargs: Any) -> Any:
        observe()
        return original(*args, **kwargs)

    patch(undo, owner, name, observed)


def after_calls(undo: ExitStack, owner: Any, name: str, observe: Callable[[Any], None]) -> None:
    """Calls `observe` with the instance after each call of a method."""
    original = getattr(owner, name)

    def observed(self: object, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        observe(self)
        return result

    patch(undo, owner, name, observed)


def at_child_exit(act: Callable[[], None]) -> bool:
    """In a child of `multiprocessing`, which skips `atexit`, calls `act` at the end. True if so."""
    multiprocessing = sys.modules.get("multiprocessing")
    if not (multiprocessing and multiprocessing.parent_process()):
        return False
    from multiprocessing.util import Finalize

    Finalize(None, act, exitpriority=0)
    return True


class ThreadEndHook:
    """Calls a function in this thread as it ends, unless `cancel` was called."""

    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act
        self._thread = threading.get_ident()
        self._local = threading.local()
        # Python frees a thread's own values in that thread, once its function has returned.
        self._local.value = value = threading.Event()
        self._finalizer = weakref.finalize(value, self._on_end)
        self._finalizer.atexit = False

    def cancel(self) -> None:
        self._finalizer.detach()

    def _on_end(self) -> None:
        if threading.get_ident() == self._thread:
            self._act()


class ImportHook(MetaPathFinder):
    """Calls a function as soon as its package has been imported."""

    def __init__(self, waiting: dict[str, Callable[[], None]]) -> None:
        self._waiting = waiting
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another finder of this kind asks all the others too, and so asks this one again.
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.remove(name)
        if spec and spec.loader and hasattr(spec.loader, "exec_module"):
            run = spec.loader.exec_module

            def run_and_notify(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name and (notify := self._waiting.pop(name, None)):
                    with log_errors("find the steps"):
                        notify()

            spec.loader.exec_module = run_and_notify  # type: ignore[method-assign]
        return spec
