"""The stored keys of event arguments, and the `args` and `arg_values` tables that hold them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, field

from steplens.core.arrays import MISSING, NONE, Flags, Ints, gather, map_blocks, search_sorted
from steplens.core.numbers import whole_number
from steplens.core.versions import StrEnum
from steplens.readers.scan.fields import label
from steplens.store.columns import Text
from steplens.store.executions import EXECUTION_KEY
from steplens.store.schema import HOST, Args, ArgValues, decode_args

# Kineto rounds occupancy to a whole percentage of at most 64 warps per SM.
_WARPS_FOR_ONE_PERCENT = 0.64
# Python may refuse to parse an integer with more digits than this.
_MAX_DIGITS = 640
_OVERLONG_NUMBER = re.compile(rf"(?<![0-9])[0-9]{{{_MAX_DIGITS + 1}}}")


class Arg(StrEnum):
    """The event arguments that steplens interprets. Each value is the stored key."""

    # Ops, kernels and copies.
    SHAPES = "Input Dims"
    OLD_SHAPES = "Input dims"
    DTYPES = "Input type"
    SCALARS = "Concrete Inputs"
    STACK = "Call stack"
    """Frames as `file(line): function`, innermost first, separated by `;`."""
    FRAMEWORK_OP = "framework op"
    """The op behind an event, where no span around the event is that op."""
    FLOPS = "flops"
    BYTES_MOVED = "bytes"
    PRECISION = "precision"
    """What a product's inputs are multiplied as, such as `tf32`, where the program settles it."""
    PRODUCT = "product"
    """A matmul's batch, m, n and k."""
    EXECUTED_SHARE = "executed share"
    """The share of `FLOPS` that a mask leaves, if that is not all."""
    EXECUTION = EXECUTION_KEY
    """The id that the kernels of one execution of a compiled op share, if it has several."""
    COPY_DIRECTION = "copy direction"
    """`HtoD` or `DtoH`, on a copy to or from the host whose name does not say so."""
    GRID = "grid"
    BLOCK = "block"
    SHARED_MEMORY = "shared memory"
    REGISTERS = "registers per thread"
    BLOCKS_PER_SM = "blocks per SM"
    WARPS_PER_SM = "warps per SM"
    OCCUPANCY_PERCENT = "est. achieved occupancy %"
    DEVICE = "device"
    """The device of an event, if that is not the owner of its track."""
    STREAM = "stream"
    RECORDED_DURATION = "recorded duration ns"
    """The duration in the file, where the stored one differs."""

    # Links between events.
    CORRELATION = "correlation"
    """The id that a runtime call shares with the device work or sync record that it caused."""
    EXTERNAL_ID = "External id"
    """The id that an op shares with its device work."""
    OLD_EXTERNAL_ID = "external id"
    SEQUENCE = "Sequence number"
    """The number that a forward op shares with its autograd node."""
    EVENT_INDEX = "Ev Idx"
    AWAITED_STREAM = "wait_on_stream"
    EVENT_RECORD = "wait_on_cuda_event_record_corr_id"
    """On a sync record, the `CORRELATION` of the call that recorded the awaited event."""

    # Collectives. Peers are global ranks.
    COLLECTIVE = "Collective name"
    COLLECTIVE_DTYPE = "dtype"
    INPUT_ELEMENTS = "In msg nelems"
    OUTPUT_ELEMENTS = "Out msg nelems"
    GROUP_NAME = "Process Group Name"
    GROUP_ID = "Process Group ID"
    GROUP_SIZE = "Group size"
    GROUP_RANKS = "Process Group Ranks"
    DESTINATION_RANK = "Dst Rank"
    SOURCE_RANK = "Src Rank"
    COLLECTIVE_NUMBER = "Seq"
    """The group's count of collectives, which is equal on all its ranks."""
    COLLECTIVE_STATE = "collective state"

    # Allocations and allocator states. Sizes are in bytes, and totals are those after the event.
    MEMORY_DEVICE_TYPE = "Device Type"
    MEMORY_DEVICE = "Device Id"
    ADDRESS = "Addr"
    BYTES = "Bytes"
    """The size of an allocation, negative for a free; or the size of a request that failed."""
    ALLOCATED = "Total Allocated"
    RESERVED = "Total Reserved"
    LARGEST_FREE = "Largest Free Block"


XPLANE_KEYS = (
    *("step_num", "group_id", "run_id", "id", "parent_id", "iter_num", "flow", "_p", "_c"),
    *("device_offset_ps", "device_duration_ps", "scope_range_id", "element_id", "program_counter"),
    *("bytes_available", "bytes_reserved", "peak_bytes_in_use", "requested_bytes"),
)
# Integer arguments that differ per event, and so are stored in `arg_values` and not as JSON.
# Stored runs refer to them by position: only append.
LIFTED_KEYS = (
    *map(str, (Arg.CORRELATION, Arg.EXTERNAL_ID, Arg.OLD_EXTERNAL_ID, Arg.SEQUENCE, Arg.ADDRESS)),
    *map(str, (Arg.BYTES, Arg.ALLOCATED, Arg.RESERVED, Arg.RECORDED_DURATION, Arg.EVENT_RECORD)),
    *map(str, (Arg.COLLECTIVE_NUMBER, Arg.EVENT_INDEX)),
    *("Record function id", "Python id", "Python parent id", "Profiler Event Index"),
    *("external ts", "cid", "Comms Id", "seq_num"),
    *("peak_allocated", "peak_reserved", *XPLANE_KEYS),
    str(Arg.EXECUTION),
    # Ascend's and Intel's.
    *("connection_id", "Task Id", "task id", "kernel_id", "appended", "submitted"),
)
KEY_CODES = {key: code for code, key in enumerate(LIFTED_KEYS)}


def memory_device_args(device: int | str, is_host: bool = False) -> dict[str, Any]:
    """The arguments that say whose memory an allocation or allocator state is about."""
    return {Arg.MEMORY_DEVICE_TYPE: int(not is_host), Arg.MEMORY_DEVICE: device}


def memory_device(args_json: str) -> str | None:
    """The label of the device that `memory_device_args` names."""
    args = decode_args(args_json)
    is_host = whole_number(args.get(Arg.MEMORY_DEVICE_TYPE)) == 0
    return HOST if is_host else label(args.get(Arg.MEMORY_DEVICE))


class _ColumnArgs(msgspec.Struct, gc=False):
    """The arguments that have a column. Decoding only these is several times faster than all."""

    shapes: Raw = field(name=Arg.SHAPES.value, default=Raw())
    old_shapes: Raw = field(name=Arg.OLD_SHAPES.value, default=Raw())
    dtypes: Raw = field(name=Arg.DTYPES.value, default=Raw())
    scalars: Raw = field(name=Arg.SCALARS.value, default=Raw())
    stack: Any = field(name=Arg.STACK.value, default=None)
    percent: Any = field(name=Arg.OCCUPANCY_PERCENT.value, default=None)
    warps: Any = field(name=Arg.WARPS_PER_SM.value, default=None)
    size: Any = field(name=Arg.BYTES_MOVED.value, default=None)
    op: Any = field(name=Arg.FRAMEWORK_OP.value, default=None)
    flops: Any = None
    grid: Raw = Raw()
    block: Raw = Raw()
    device: Any = None


_decode = msgspec.json.Decoder(_ColumnArgs).decode


def _decode_column_args(text: str) -> _ColumnArgs:
    try:
        return _decode(text)
    except msgspec.DecodeError:
        return _ColumnArgs()


def args_table(texts: Sequence[str]) -> Args:
    """Builds the table of distinct arguments, with a column for each that analyses use."""
    decoded = list(map(_decode_column_args, texts))
    # Many have none of those arguments, and share the first row until the end.
    empty = _ColumnArgs()
    has_any = np.fromiter(map(empty.__ne__, decoded), bool, len(decoded))
    rows = [empty, *compress(decoded, has_any.tolist())]
    table = Args(
        json=Text(np.full(len(rows), NONE, np.int32), []),
        shapes=_list_column(row.shapes or row.old_shapes for row in rows),
        dtypes=_list_column(row.dtypes for row in rows),
        scalars=_list_column(row.scalars for row in rows),
        stack=Text.of(_reverse_stack(row.stack) if row.stack else None for row in rows),
        op=Text.of(row.op if isinstance(row.op, str) else None for row in rows),
        flops=count_column(row.flops for row in rows),
        bytes=count_column(row.size for row in rows),
        grid=_list_column(row.grid for row in rows),
        block=_list_column(row.block for row in rows),
        occupancy=np.array([np.nan if row.percent is None else _occupancy(row) for row in rows]),
    )
    json = Text(np.arange(len(texts), dtype=np.int32), texts)
    return replace(table.take(np.cumsum(has_any) * has_any), json=json)


def count_column(values: Iterable[object]) -> Ints:
    counts = (None if value is None else whole_number(value) for value in values)
    return np.array([MISSING if count is None else count for count in counts], np.int64)


def _list_column(values: Iterable[Raw]) -> Text:
    return Text.of([str(value, "utf-8") if value else None for value in values]).map_text(
        lambda text: text if _is_usable_list(text) else None
    )


def _is_usable_list(text: str) -> bool:
    is_overlong = len(text) > _MAX_DIGITS and _OVERLONG_NUMBER.search(text)
    return text.startswith("[") and text != "[]" and not is_overlong


def _reverse_stack(stack: object) -> str | None:
    frames = stack.split(";")[::-1] if isinstance(stack, str) else []
    return ";".join(filter(None, frames)) or None


def _occupancy(row: _ColumnArgs) -> float:
    if not isinstance(row.percent, int | float) or not 0 <= row.percent <= 100:
        return np.nan
    # Kineto also writes 0 when its calculator fails, as for kernels that opt in to more shared
    # memory. A true 0 has almost no warps.
    has_warps = isinstance(row.warps, int | float) and row.warps >= _WARPS_FOR_ONE_PERCENT
    return np.nan if row.percent == 0 and has_warps else row.percent / 100


def stated_devices(args: Text) -> Text:
    """The `Arg.DEVICE` of each row of JSON arguments."""
    return args.map_text(lambda text: label(_decode_column_args(text).device))


def values_among(table: ArgValues, mask: Flags, *keys: Arg) -> tuple[Ints, Ints]:
    """The rows of the events in `mask` that have one of these lifted arguments, and its values."""
    codes = [KEY_CODES[key] for key in keys]

    def select(block: slice) -> tuple[Ints, Ints]:
        key = table.key.codes[block]
        rows = reduce(np.logical_or, (key == code for code in codes)).nonzero()[0]
        events = table.event[block].take(rows)
        kept = gather(mask, events).nonzero()[0]
        return events.take(kept), table.value[block].take(rows.take(kept))

    events, values = zip(*map_blocks(select, max(len(table), 1)), strict=True)
    return np.concatenate(events), np.concatenate(values)


def values_for(table: ArgValues, mask: Flags, *keys: Arg) -> Ints:
    """A lifted argument for each event in `mask`, in order, with `MISSING` where it has none."""
    rows = np.flatnonzero(mask)
    if not len(rows):
        return np.empty(0, np.int64)
    events, values = values_among(table, mask, *keys)
    if np.array_equal(events, rows):
        return values
    column = np.full(len(rows), MISSING)
    column[search_sorted(rows, events.astype(np.int64))] = values
    return column
