"""`dataclass`, at a tenth of the standard one's cost to define a class.

The standard decorator compiles up to six methods for each class, which for the classes behind one
summary takes as long as importing NumPy. This one compiles none: all classes share their methods'
code. They are still dataclasses, so `fields`, `replace` and msgspec work on them. A class and its
bases must use the same decorator.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, field, fields
from functools import cache, partial
from reprlib import recursive_repr
from types import FunctionType
from typing import Any, TypeVar, overload

from steplens.core.versions import dataclass_transform

_Class = TypeVar("_Class", bound=type)


@overload
def dataclass(cls: _Class, /) -> _Class: ...
@overload
def dataclass(*, frozen: bool = False, eq: bool = True) -> Callable[[_Class], _Class]: ...
@dataclass_transform(field_specifiers=(field,))
def dataclass(cls: Any = None, /, *, frozen: bool = False, eq: bool = True) -> Any:
    """Like `dataclasses.dataclass`. A class that needs other options uses that one."""
    if cls is None:
        return partial(dataclass, frozen=frozen, eq=eq)
    # Without a docstring, one would be made from the signature.
    cls.__doc__ = cls.__doc__ or cls.__name__
    methods: dict[str, object] = {"__repr__": _repr}
    if eq:
        methods |= {"__eq__": _eq, "__hash__": _hash if frozen else None}
    if frozen:
        methods |= {"__setattr__": _refuse_change, "__delattr__": _refuse_change}
    dataclasses.dataclass(cls, init=False, repr=False, eq=False)
    for name, method in (methods | {"__init__": _init_of(cls)}).items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _fill(arguments: dict[str, Any]) -> None:
    """Sets the fields from the arguments of `__init__`."""
    arguments.pop("self").__dict__.update(arguments)


def _init() -> None:
    """The code of every `__init__`. Each class gives a copy its own parameters and `_fill`."""
    _fill(locals())


def _init_of(cls: Any) -> FunctionType:
    specs = fields(cls)
    factories = [(s.name, s.default_factory) for s in specs if s.default_factory is not MISSING]
    has_post_init = hasattr(cls, "__post_init__")

    def fill_and_finish(arguments: dict[str, Any]) -> None:
        self = arguments["self"]
        for name, factory in factories:
            if arguments.get(name, MISSING) is MISSING:
                arguments[name] = factory()
        _fill(arguments)
        if has_post_init:
            self.__post_init__()

    names = ["self"]
    defaults = []
    for spec in (spec for spec in specs if spec.init):
        names.append(spec.name)
        if spec.default is not MISSING or spec.default_factory is not MISSING:
            defaults.append(spec.default)
        elif defaults:
            raise TypeError(f"non-default argument {spec.name!r} follows default argument")
    code = _init.__code__.replace(
        co_name="__init__",
        co_argcount=len(names),
        co_nlocals=len(names),
        co_varnames=tuple(names),
    )
    fill = fill_and_finish if factories or has_post_init else _fill
    init = FunctionType(code, {"_fill": fill, "__name__": cls.__module__}, None, tuple(defaults))
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    init.__doc__ = None
    return init


@cache
def _compared_names(cls: Any) -> tuple[str, ...]:
    return tuple(spec.name for spec in fields(cls) if spec.compare)


def _compared(self: Any) -> tuple[object, ...]:
    return tuple([getattr(self, name) for name in _compared_names(self.__class__)])


def _eq(self: Any, other: object) -> Any:
    if type(other) is not type(self):
        return NotImplemented
    return _compared(self) == _compared(other)


def _hash(self: Any) -> int:
    return hash(_compared(self))


@recursive_repr()
def _repr(self: Any) -> str:
    shown = (f"{spec.name}={getattr(self, spec.name)!r}" for spec in fields(self) if spec.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse_change(self: Any, name: str, value: object = None) -> None:
    raise FrozenInstanceError(f"cannot assign to field {name!r}")
