"""The notation for a tensor's axes: einops' own, with `+` for parts that follow each other.

`(groups (queries + keys + values)) hidden` is a matrix whose rows come in groups of three parts.
An expression with sums has a *branch* for each part, and a link ties two branches together.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._pieces import Shape
from steplens.checkpoint.mapping.links import Link, View

Sizes = Mapping[str, int]
Product = tuple["Factor", ...]
Factor = str | tuple[Product, ...]
"""A name, a number, or the terms of a sum in brackets."""
Axes = tuple[Factor, ...]

ELLIPSIS = "..."
_WORD = re.compile(r"[A-Za-z]\w*|[1-9][0-9]{0,14}", re.ASCII)
_TOKEN = re.compile(r"\w+|\.\.\.|\S")
_PADDING = re.compile(r"pad(ding)?\d*")
_MAX_TOKENS = 128
_MAX_BRANCHES = 256


class Index(NamedTuple):
    size: int
    axis: int
    step: int


class Branch(NamedTuple):
    """One part of a tensor: where it starts, and how each named index moves through it."""

    start: Shape
    indexes: tuple[tuple[str, Index], ...]


@lru_cache(1024)
def parse_axes(text: str) -> Axes:
    tokens = _TOKEN.findall(text)[::-1]
    if len(tokens) > _MAX_TOKENS:
        raise CheckpointError(f"{text!r:.40} is too long for the axes of a tensor")

    def factors(is_outermost: bool) -> Product:
        found: list[Factor] = []
        while tokens and tokens[-1] not in "+)":
            if (token := tokens.pop()) == "(":
                terms = [factors(False)]
                while tokens and tokens[-1] == "+":
                    tokens.pop()
                    terms.append(factors(False))
                if not tokens or not all(terms):
                    raise CheckpointError(f"{text.strip()!r} has an open or empty bracket")
                tokens.pop()
                found.append(tuple(terms))
            elif _WORD.fullmatch(token) or (token == ELLIPSIS and is_outermost):
                found.append(token)
            else:
                raise CheckpointError(f"{text.strip()!r} has a stray {token!r}")
        return tuple(found)

    axes = factors(True)
    if tokens or axes.count(ELLIPSIS) > 1:
        raise CheckpointError(f"{text.strip()!r} has a stray {(tokens or [ELLIPSIS])[-1]!r}")
    return axes


def split_axes(text: str) -> list[str]:
    """The text of each axis."""
    axes = [""]
    for word in text.split():
        is_open = axes[-1].count("(") > axes[-1].count(")")
        axes += [f"{axes.pop()} {word}" if is_open else word]
    return axes[1:]


def names_in(factors: Product) -> Iterator[str]:
    """The names in an expression, without its numbers."""
    for factor in factors:
        if not isinstance(factor, str):
            yield from (name for term in factor for name in names_in(term))
        elif not factor.isdigit():
            yield factor


def _size(factor: Factor, sizes: Sizes) -> int:
    if isinstance(factor, str):
        return int(factor) if factor.isdigit() else sizes[factor]
    return sum(math.prod(_size(each, sizes) for each in term) for term in factor)


def shape_of(axes: Axes, sizes: Sizes) -> Shape:
    return tuple(_size(axis, sizes) for axis in axes)


def solve(known: Sizes, tensors: Sequence[tuple[Axes, Shape]]) -> dict[str, int]:
    """Adds the sizes that follow from shapes. Compare with `shape_of` to see that they fit."""
    sizes = dict(known)
    pending = [pair for axes, shape in tensors for pair in zip(axes, shape, strict=False)]
    for _ in pending:
        for axis, size in pending:
            if len(unknown := set(names_in((axis,))).difference(sizes)) == 1:
                (name,) = unknown
                sizes[name] = _smallest_size(axis, name, size, sizes)
    return sizes


def _smallest_size(axis: Factor, name: str, size: int, sizes: Sizes) -> int:
    return bisect_left(range(size), size, key=lambda guess: _size(axis, {**sizes, name: guess}))


def branches_of(axes: Axes, sizes: Sizes) -> list[Branch]:
    """The parts of a tensor in order, without those that are padding."""
    per_axis = [_product_parts((axis,), sizes, number, 1) for number, axis in enumerate(axes)]
    _require_few(math.prod(map(len, per_axis)))
    found = []
    for choice in product(*per_axis):
        indexes = tuple(index for _, each in choice for index in each)
        if len(dict(indexes)) < len(indexes):
            names = [name for name, _ in indexes]
            raise CheckpointError(f"{max(names, key=names.count)!r} stands for two axes at once")
        found.append(Branch(tuple(offset for offset, _ in choice), indexes))
    return found


_Part = tuple[int, tuple[tuple[str, Index], ...]]


def _product_parts(factors: Product, sizes: Sizes, axis: int, step: int) -> list[_Part]:
    parts: list[_Part] = [(0, ())]
    for factor in reversed(factors):
        own: list[_Part] = []
        if not isinstance(factor, str):
            offset = 0
            for term in factor:
                inner = _product_parts(term, sizes, axis, step)
                own += [(offset + start, indexes) for start, indexes in inner]
                offset += step * _size((term,), sizes)
        elif factor == "1":
            own.append((0, ()))
        elif not _PADDING.fullmatch(factor):
            own.append((0, ((factor, Index(_size(factor, sizes), axis, step)),)))
        _require_few(len(own) * len(parts))
        parts = [(a + b, (*outer, *inner)) for a, outer in own for b, inner in parts]
        step *= _size(factor, sizes)
    return parts


def _require_few(branches: int) -> None:
    if branches > _MAX_BRANCHES:
        raise CheckpointError(f"the axes cut a tensor into over {_MAX_BRANCHES} parts")


def fix(branch: Branch, positions: Mapping[str, int]) -> Branch:
    """The part of a branch at one position of some indexes, such as one layer of a stack."""
    start = list(branch.start)
    free = []
    for name, index in branch.indexes:
        if name in positions:
            start[index.axis] += positions[name] * index.step
        else:
            free.append((name, index))
    return branch if len(free) == len(branch.indexes) else Branch(tuple(start), tuple(free))


def link_branches(source_name: str, source: Branch, target_name: str, target: Branch) -> Link:
    extent, from_axes, from_steps, to_axes, to_steps = _joined(source.indexes, target.indexes)
    return Link(
        extent,
        View(source_name, source.start, from_axes, from_steps),
        View(target_name, target.start, to_axes, to_steps),
    )


@lru_cache(1024)
def _joined(
    source: tuple[tuple[str, Index], ...], target: tuple[tuple[str, Index], ...]
) -> tuple[Shape, ...]:
    """The extent, and each side's axes and steps. Indexes that are neighbours in both are one."""
    old = dict(source)
    if lone := sorted(set(old).symmetric_difference(dict(target))):
        raise CheckpointError(f"{lone[0]!r} is on one side only")
    rows: list[tuple[int, ...]] = []
    for name, (size, axis, step) in target:
        if size == 1:
            continue
        row = (size, old[name].axis, old[name].step, axis, step)
        if rows and rows[-1][1:] == (row[1], row[2] * size, axis, step * size):
            row = (rows.pop()[0] * size, *row[1:])
        rows.append(row)
    return tuple(zip(*rows, strict=True)) or ((),) * 5
