"""`Layout`: how one tensor lies on a mesh, where its dimensions are cut, and a diagram of that."""

import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args

import numpy as np

from steplens.core import limits
from steplens.core.arrays import Ints
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._mesh import Mesh, format_devices
from steplens.sharding.frameworks import backend

Uneven = Literal["chunk", "padded", "balanced", "error"]
Shape = tuple[int, ...]
Reduce = Literal["sum", "avg", "max", "min"]
Spec = str | Sequence[str | Sequence[str] | None]
Slices = tuple[slice, ...]

MATCH = ("match",)
_TENSORFLOW_LAYOUT = re.compile(r"(sharding_specs|parted|maximal):(\S*) mesh:(\S+)")
_DEFAULTS = {"partial": "", "reduce": "sum", "uneven": "chunk"}
_MAX_ROWS = 8
_MAX_COLUMNS = 8
_MAX_CELL_CHARS = 24
_ELLIPSIS = "…"


def shard_edges(size: int, counts: Sequence[int], uneven: Uneven) -> Ints:
    """The boundaries of the shards of a dimension, from 0 to `size`.

    `counts` has the sizes of the mesh axes that split it, and `uneven` says where the cuts fall if
    they do not divide it.
    """
    total = math.prod(counts)
    if size % total == 0:
        return np.arange(total + 1) * (size // total)
    if uneven == "balanced":
        index = np.arange(total + 1)
        return index * (size // total) + np.minimum(index, size % total)
    bounds = np.array([0, size], np.int64)
    for count in counts if uneven == "chunk" else [total]:
        lengths = np.diff(bounds)[:, None]
        within = np.minimum(np.arange(count) * -(-lengths // count), lengths)
        bounds = np.append(bounds[:-1, None] + within, size)
    return bounds


def check_shape(shape: Iterable[int]) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise ShardingTypeError(f"a shape is a list of integers, not {shape!r}") from None
    # Counts of bytes, summed over many devices, must fit an int64.
    if any(size < 0 for size in sizes) or math.prod(filter(None, sizes)) >= 2**48:
        raise ShardingError(f"{sizes} is no shape; sizes count from 0, to 2**48 elements in all")
    return sizes


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """`Layout("dp,*", mesh)` splits rows over `dp`, keeps columns whole, and copies the rest.

    `dp+tp` splits one dimension over two axes, the first outermost. `match` keeps the split that
    the tensor has. Devices along a `partial` axis hold terms that are yet to be reduced. The
    keywords may also follow in the text, as in `"*,tp;partial=dp"`.
    """

    spec: tuple[tuple[str, ...], ...]
    """For each dimension of the tensor, the mesh axes that split it."""
    mesh: Mesh
    partial: tuple[str, ...]
    reduce: Reduce
    uneven: Uneven

    def __init__(
        self,
        spec: Spec,
        mesh: Mesh,
        *,
        partial: str | Sequence[str] = (),
        reduce: Reduce = "sum",
        uneven: Uneven = "chunk",
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise ShardingTypeError(
                f"a layout needs a steplens Mesh, not a {type(mesh).__name__}; "
                "see Mesh('dp=2,tp=4'), Mesh.from_device_mesh and Mesh.from_jax"
            )
        options: dict[str, Any] = {"partial": partial, "reduce": reduce, "uneven": uneven}
        entries = _parse_spec(spec, options)
        if len(entries) > limits.MAX_AXES:
            raise ShardingError(
                f"no tensor has {len(entries):,} dimensions; give {limits.MAX_AXES} at most"
            )
        terms = _parse_entry(options["partial"] or None)
        for option, choices in (("reduce", get_args(Reduce)), ("uneven", get_args(Uneven))):
            if options[option] not in choices:
                raise ShardingError(
                    f"{option}={options[option]!r} is not a choice; use {' or '.join(choices)}"
                )
        if entries.count(MATCH) > 1:
            raise ShardingError(f"{spec!r} uses 'match' twice; name the axes of all but one")
        used = [axis for entry in entries if entry != MATCH for axis in entry] + list(terms)
        for axis in used:
            mesh.axis_size(axis)
            if used.count(axis) > 1:
                text = _format_spec(entries) + (f";partial={'+'.join(terms)}" if terms else "")
                raise ShardingError(
                    f"the layout {text!r} uses mesh axis {axis!r} twice; use it once"
                )
        vars(self).update(
            spec=entries,
            mesh=mesh,
            partial=tuple(axis for axis in mesh.axis_names if axis in terms),
            reduce=options["reduce"] if terms else "sum",
            uneven=options["uneven"],
        )

    @classmethod
    def replicated(cls, mesh: Mesh, rank: int) -> "Layout":
        return cls([None] * rank, mesh)

    @classmethod
    def sharded(cls, mesh: Mesh, axis: str, rank: int, dim: int = 0) -> "Layout":
        """Splits dimension `dim` over one mesh axis, and keeps the other dimensions whole."""
        spec: list[str | None] = [None] * rank
        spec[_check_dim(dim, rank)] = axis
        return cls(spec, mesh)

    @property
    def rank(self) -> int:
        """How many dimensions the tensor has."""
        return len(self.spec)

    def num_shards(self, dim: int) -> int:
        self._require_resolved()
        return self.mesh._size_of(self.spec[_check_dim(dim, self.rank)])

    def delete(self, dims: Iterable[int]) -> "Layout":
        """The layout of a tensor that has lost these dimensions."""
        drop = {_check_dim(dim, self.rank) for dim in dims}
        return self._replace(spec=[entry for dim, entry in enumerate(self.spec) if dim not in drop])

    def slices(self, shape: Iterable[int]) -> list[Slices]:
        """What each device holds of a tensor of this shape, in the order of `mesh.devices`."""
        start, stop = self._boxes(check_shape(shape))
        return [tuple(map(slice, *box)) for box in zip(start.tolist(), stop.tolist(), strict=True)]

    def local_shapes(self, shape: Iterable[int]) -> list[Shape]:
        """The shape of each device's shard, in the order of `mesh.devices`."""
        start, stop = self._boxes(check_shape(shape))
        return list(map(tuple, (stop - start).tolist()))

    def draw(self, shape: Iterable[int] | None = None) -> str:
        """A picture in text of which devices hold what. With a shape, it shows the ranges too."""
        return _build_diagram(self, None if shape is None else check_shape(shape)).to_text()

    @classmethod
    def from_string(cls, text: str) -> "Layout":
        """Reads TensorFlow's form, `sharding_specs:x,unsharded, mesh:...`."""
        match = _TENSORFLOW_LAYOUT.fullmatch(text.strip())
        if not match:
            raise ShardingError(
                f"{text!r} is no TensorFlow layout; it should read "
                "sharding_specs:x,unsharded, mesh:..."
            )
        if match[1] != "sharding_specs":
            raise ShardingError(
                f"a {match[1]!r} layout does not say where each element of a tensor lies; "
                "use sharding_specs, on a mesh of one device if need be"
            )
        spec = match[2].removesuffix(",").split(",") if match[2] else []
        return Layout(spec, Mesh.from_string(match[3]))

    def to_string(self, device_type: str = "CPU") -> str:
        """Writes TensorFlow's form, which has no partial sums and one axis per dimension."""
        if self.partial or any(len(entry) > 1 for entry in self.spec):
            raise ShardingError(
                f"TensorFlow has no text for {str(self)!r}: it knows neither partial sums nor "
                "two axes on one dimension; use str(layout)"
            )
        specs = "".join(f"{entry[0] if entry else 'unsharded'}," for entry in self.spec)
        return f"sharding_specs:{specs} mesh:{self.mesh.to_string(device_type)}"

    @classmethod
    def from_placements(cls, placements: Sequence[Any], device_mesh: Any, rank: int) -> "Layout":
        """Converts PyTorch placements. `rank` is the number of the tensor's dimensions."""
        mesh = device_mesh if isinstance(device_mesh, Mesh) else Mesh.from_device_mesh(device_mesh)
        return cast(Layout, backend("torch", "convert").from_placements(placements, mesh, rank))

    def to_placements(self) -> tuple[Any, ...]:
        """Converts to PyTorch placements, for use with `mesh.to_device_mesh()`."""
        self._require_resolved()
        return tuple(backend("torch", "convert").to_placements(self))

    @classmethod
    def from_named_sharding(cls, sharding: Any, rank: int | None = None) -> "Layout":
        """Converts a JAX `NamedSharding`. `rank` restores trailing dimensions that it omits."""
        return cast(Layout, backend("jax", "convert").from_sharding(sharding, rank))

    def to_named_sharding(self) -> Any:
        self._require_resolved()
        return backend("jax", "convert").to_sharding(self)

    def __str__(self) -> str:
        options = {"partial": "+".join(self.partial), "reduce": self.reduce, "uneven": self.uneven}
        chosen = (f";{key}={value}" for key, value in options.items() if value != _DEFAULTS[key])
        return _format_spec(self.spec) + "".join(chosen)

    def __repr__(self) -> str:
        return f"Layout({str(self)!r}, {self.mesh!r})"

    def _repr_html_(self) -> str | None:
        return None if MATCH in self.spec else _build_diagram(self, None).to_html()

    def _replace(self, **changes: Any) -> "Layout":
        kept = {name: getattr(self, name) for name in ("spec", "mesh", *_DEFAULTS)}
        return Layout(**kept | changes)

    def _resolve_match(self, source: "Layout") -> "Layout":
        """This layout, with `match` replaced by the source's split of that dimension."""
        if MATCH not in self.spec:
            return self
        pairs = zip(self.spec, source.spec, strict=True)
        try:
            return self._replace(spec=[old if new == MATCH else new for new, old in pairs])
        except ShardingError as error:
            raise ShardingError(f"{str(self)!r} cannot match {str(source)!r}: {error}") from None

    def _on_mesh(self, mesh: Mesh) -> "Layout":
        """The same splits on another mesh, as far as it has axes of the same names."""
        spec = [[axis for axis in entry if axis in mesh.axis_names] for entry in self.spec]
        return Layout(spec, mesh, uneven=self.uneven)

    @property
    def _replica_axes(self) -> list[str]:
        """The axes along which devices hold the same values."""
        used = {*self.partial, *(axis for entry in self.spec for axis in entry)}
        return [axis for axis in self.mesh.axis_names if axis not in used]

    def _holders(self) -> Ints:
        """Device ids, indexed by shard (in row-major order), term of a partial sum, and replica."""
        self._require_resolved()
        splitting = [axis for entry in self.spec for axis in entry]
        return self.mesh._device_grid(splitting, self.partial, self._replica_axes)

    def _edges(self, shape: Shape) -> list[Ints]:
        """For each dimension, the boundaries of its shards."""
        self._require_fit(shape)
        return [
            shard_edges(size, [self.mesh.axis_size(axis) for axis in entry], self.uneven)
            for size, entry in zip(shape, self.spec, strict=True)
        ]

    def _boxes(self, shape: Shape) -> tuple[Ints, Ints]:
        """Where each device's shard starts and stops, as two arrays by device and dimension."""
        start, stop = np.empty((2, self.mesh.size, self.rank), np.int64)
        columns = np.indices(self.mesh.shape).reshape(-1, self.mesh.size)
        coordinates = dict(zip(self.mesh.axis_names, columns, strict=True))
        for dim, bounds in enumerate(self._edges(shape)):
            shard = self._shard(self.spec[dim], coordinates)
            start[:, dim] = bounds[shard]
            stop[:, dim] = bounds[shard + 1]
        return start, stop

    def _box(self, shape: Shape, device: int) -> list[tuple[int, int]]:
        """One device's start and stop in each dimension."""
        coordinates = self.mesh.coordinates(device)
        box = []
        for entry, bounds in zip(self.spec, self._edges(shape), strict=True):
            shard = self._shard(entry, coordinates)
            box.append((int(bounds[shard]), int(bounds[shard + 1])))
        return box

    def _shard(self, entry: tuple[str, ...], coords: Mapping[str, Any]) -> Any:
        """Which shard of a dimension lies at these coordinates, given as numbers or columns."""
        return sum(
            coords[axis] * self.mesh._size_of(entry[i + 1 :]) for i, axis in enumerate(entry)
        )

    def _tiles_evenly(self, shape: Shape) -> bool:
        return all(size % self.num_shards(dim) == 0 for dim, size in enumerate(shape))

    def _require_fit(self, shape: Shape) -> None:
        self._require_rank(shape)
        self._require_resolved()
        if self.uneven == "error":
            self._require_even(shape, "pad it, or choose another `uneven`")

    def _require_rank(self, shape: Shape) -> None:
        if len(shape) != self.rank:
            raise ShardingError(
                f"the layout {str(self)!r} has rank {self.rank}, but the shape {shape} has rank "
                f"{len(shape)}; give one entry for each dimension, * for a whole one"
            )

    def _require_even(self, shape: Shape, advice: str) -> None:
        for dim, (size, entry) in enumerate(zip(shape, self.spec, strict=True)):
            if entry != MATCH and size % (count := self.mesh._size_of(entry)):
                raise ShardingError(
                    f"dimension {dim} of size {size} does not divide over mesh axis "
                    f"{'+'.join(entry)!r} of size {count}; {advice}"
                )

    def _require_resolved(self) -> None:
        if MATCH in self.spec:
            raise ShardingError(
                f"{str(self)!r} has a 'match', which only a relayout can resolve; name the axis"
            )


def _parse_spec(spec: Spec, options: dict[str, Any]) -> tuple[tuple[str, ...], ...]:
    """Parses the mesh axes of each dimension. Settings after a `;` are written into `options`."""
    if not isinstance(spec, str):
        if not isinstance(spec, Iterable):
            raise ShardingTypeError(f"{spec!r} is no spec; pass 'dp,*' or ['dp', None]")
        return tuple(map(_parse_entry, spec))
    dims, *settings = spec.split(";")
    for setting in settings:
        key, is_set, value = (word.strip() for word in setting.partition("="))
        if key not in options or not is_set:
            raise ShardingError(f"{setting!r} in {spec!r} is none of partial=, reduce= and uneven=")
        options[key] = value
    return tuple(map(_parse_entry, dims.split(","))) if dims.strip() else ()


def _parse_entry(entry: object) -> tuple[str, ...]:
    if entry is None:
        return ()
    if isinstance(entry, str):
        is_whole = entry.strip() in ("*", "unsharded")
        return () if is_whole else tuple(axis.strip() for axis in entry.split("+"))
    if isinstance(entry, Sequence) and all(isinstance(axis, str) for axis in entry):
        return tuple(entry)
    raise ShardingTypeError(f"{entry!r} names no mesh axis; use a name, a tuple of names, or '*'")


def _format_spec(spec: Iterable[tuple[str, ...]]) -> str:
    return ",".join("+".join(entry) or "*" for entry in spec)


def _check_dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise ShardingError(f"a tensor of rank {rank} has no dimension {dim}")
    return dim % rank


def replicated_on(axis: str, devices: Collection[int], rank: int) -> Layout:
    """A whole copy on each of these devices, which form a mesh with one axis of this name."""
    return Layout.replicated(Mesh({axis: len(devices)}, devices), rank)


@dataclass(frozen=True)
class _Diagram:
    """A grid of shards, each with the devices that hold it."""

    title: str
    column_labels: list[str]
    row_labels: list[str]
    cells: list[list[str]]

    def to_text(self) -> str:
        columns = zip(self.column_labels, *self.cells, strict=True)
        widths = [max(map(len, column)) + 2 for column in columns]
        margin = max(map(len, self.row_labels))

        def line(label: str, edges: str, cells: list[str], fill: str = " ") -> str:
            inner = edges[1].join(c.center(w, fill) for c, w in zip(cells, widths, strict=True))
            return f"{label:>{margin}}{' ' if margin else ''}{edges[0]}{inner}{edges[2]}".rstrip()

        blank = [""] * len(widths)
        lines = [self.title, line("", "   ", self.column_labels)]
        for index, (label, cells) in enumerate(zip(self.row_labels, self.cells, strict=True)):
            lines += [line("", "├┼┤" if index else "┌┬┐", blank, "─"), line(label, "│││", cells)]
        return "\n".join(filter(None, [*lines, line("", "└┴┘", blank, "─")]))

    def to_html(self) -> str:
        from html import escape

        head = "".join(f"<th>{escape(label)}</th>" for label in ["", *self.column_labels])
        rows = [f"<tr>{head}</tr>"]
        for row, (label, cells) in enumerate(zip(self.row_labels, self.cells, strict=True)):
            boxes = (
                f'<td style="background:hsl({index * 137 % 360} 60% 55% / 0.3);'
                f'padding:1em;text-align:center">{escape(cell)}</td>'
                for index, cell in enumerate(cells, row * len(cells))
            )
            rows.append(f"<tr><th>{escape(label)}</th>{''.join(boxes)}</tr>")
        return f"<table><caption>{escape(self.title)}</caption>{''.join(rows)}</table>"


def _build_diagram(layout: Layout, shape: Shape | None) -> _Diagram:
    """Lays the last dimension across and all the others down. A shape adds the shards' ranges."""
    counts = [layout.num_shards(dim) for dim in range(layout.rank)]
    bounds = None if shape is None else layout._edges(shape)
    holders = layout._holders()
    down = range(layout.rank)[:-1]
    across = range(layout.rank)[-1:]
    holders = holders.reshape(math.prod(counts[dim] for dim in down), -1, *holders.shape[1:])

    def label(dims: range, index: int | None) -> str:
        if index is None:
            return _ELLIPSIS
        indexes = zip(dims, np.unravel_index(index, [counts[dim] for dim in dims]), strict=True)
        if bounds is not None:
            return ", ".join(f"{bounds[dim][i]}:{bounds[dim][i + 1]}" for dim, i in indexes)
        return ", ".join(f"{'+'.join(layout.spec[d])}={i}" for d, i in indexes if layout.spec[d])

    def cell(row: int | None, column: int | None) -> str:
        if row is None or column is None:
            return _ELLIPSIS
        text = " + ".join(format_devices(sorted(term)) for term in holders[row, column].tolist())
        return text if len(text) <= _MAX_CELL_CHARS else text[: _MAX_CELL_CHARS - 1] + _ELLIPSIS

    rows = _visible_indexes(holders.shape[0], _MAX_ROWS)
    columns = _visible_indexes(holders.shape[1], _MAX_COLUMNS)
    return _Diagram(
        f"{layout} on {layout.mesh}".strip(),
        [label(across, column) for column in columns],
        [label(down, row) for row in rows],
        [[cell(row, column) for column in columns] for row in rows],
    )


def _visible_indexes(count: int, limit: int) -> list[int | None]:
    """The indexes to draw, with None where a run of them is left out."""
    return [*range(count)] if count <= limit else [*range(limit - 2), None, count - 1]
