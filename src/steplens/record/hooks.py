"""Ways to learn what a script does without changing it."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Cycle:
    """Several optimizers may take turns. A step ends with the last before the first comes again."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, None] = {}
        """Since the last step ended. One that comes again means that the cycle has changed."""
        self._last: Hashable = None

    def see(self, key: Hashable) -> int:
        """How many steps have ended with this call."""
        ended = 0
        if key in self._seen:
            self._last, self._seen, ended = next(reversed(self._seen)), {}, 1
        if key == self._last:
            self._seen.clear()
            return ended + 1
        self._seen[key] = None
        return ended


@contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrapper := functools.wraps(original)(wrap(original)))
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


def before_calls(
    owner: Any, name: str, observe: Callable[[], None]
) -> AbstractContextManager[None]:
    """Tells of each call of a method."""

    def observing(original: Callable[..., Any]) -> Callable[..., Any]:
        def observed(*args: Any, **kwargs: Any) -> Any:
            observe()
            return original(*args, **kwargs)

        return observed

    return replaced(owner, name, observing)


def after_calls(
    owner: Any, name: str, observe: Callable[[Any], None]
) -> AbstractContextManager[None]:
    """Tells of each object whose method has returned."""

    def observing(original: Callable[..., Any]) -> Callable[..., Any]:
        def observed(self: object, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            observe(self)
            return result

        return observed

    return replaced(owner, name, observing)


class OnImport(MetaPathFinder):
    """Calls a function as soon as its package has been imported."""

    def __init__(self, waiting: dict[str, Callable[[], None]]) -> None:
        self._waiting = waiting

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name and (tell := self._waiting.pop(name, None)):
                    tell()

            spec.loader.exec_module = run_and_tell  # type: ignore[method-assign]
        return spec
