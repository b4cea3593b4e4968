"""The commands about tensors and their layouts: the `checkpoint` group, and `relayout`."""

import re
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from steplens.api.analyses import BY
from steplens.api.operation import SCHEDULER_HELP, Option, operation
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.core.progress import Progress
from steplens.core.units import parse_bytes
from steplens.views.result import Result

if TYPE_CHECKING:
    from steplens.checkpoint import TensorMap

_PATH_HELP = "A checkpoint's folder, file or TensorFlow prefix, or an fsspec URL."
_Path = Annotated[str, Option(_PATH_HELP, positional=True)]
_Select = Annotated[
    list[str] | None, Option("Only names that match this glob, or lie under it.", metavar="PATTERN")
]
_Drop = Annotated[list[str] | None, Option("Leave out names that match.", metavar="PATTERN")]
_Memory = Annotated[str, Option("A cap on the whole process. Default: 1GB.", metavar="SIZE")]
_Map = Annotated[
    str | None, Option("A tensor map's TOML file: splits, joins, stacks and more.", metavar="FILE")
]
_Inverse = Annotated[bool, Option("Apply --map backwards.")]
_To = Annotated[
    Literal["hf", "torchtitan", "megatron", "maxtext"] | None,
    Option("Into this framework's layout of the model. The source's is detected."),
]
_Config = Annotated[
    str | None,
    Option(
        "For --to, the Hugging Face config.json or its folder. Default: the source's.",
        metavar="PATH",
    ),
]
_Variant = Annotated[
    list[str] | None, Option("Another layout of a framework, as 0.3 or unscanned.", metavar="NAME")
]
_Links = Annotated[bool, Option("Also read files that are links out of the checkpoint's folder.")]


def _parse_pairs(
    flag: str, texts: list[str] | None, form: str, is_key_needed: bool = True
) -> dict[str, str]:
    """Splits each KEY=VALUE at its first `=` that does not open a regex look-around."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        *before, value = re.split(r"(?<!\(\?)(?<!\(\?<)=", text, maxsplit=1)
        key = before[0] if before else ""
        if (is_key_needed and not key) or key in pairs:
            cause = "repeats an earlier one" if key in pairs else f"is not {form}"
            raise SteplensError(f"--{flag} {text!r} {cause}; see --help")
        pairs[key] = value
    return pairs


def _read_map(path: str | None, is_inverse: bool) -> "TensorMap | None":
    from steplens.checkpoint import TensorMap

    if path is None:
        if is_inverse:
            raise SteplensError("--inverse needs a tensor map; pass --map FILE")
        return None
    return TensorMap.read(path).inverse() if is_inverse else TensorMap.read(path)


@operation("checkpoint list", default_top=40)
def list_(
    progress: Progress, path: _Path, select: _Select = None, follow_links: _Links = False
) -> Result:
    """The names, shapes, dtypes, layouts and sizes in a checkpoint. It reads only the index."""
    from steplens import checkpoint
    from steplens.checkpoint.selection import select_names
    from steplens.views.tensors import list_blocks

    loaded = checkpoint.open(path, follow_links=follow_links)
    rows = [loaded.entries[name] for name in select_names(list(loaded), select, None, path)]
    total = sum(row.bytes or 0 for row in rows)
    scalars = {"format": loaded.format, "ranks": loaded.ranks, "bytes": total}
    blocks = partial(list_blocks, loaded, rows)
    return Result.of_records(checkpoint.Entry, rows, blocks, loaded.notes, scalars=scalars)


@operation("checkpoint convert", default_top=20)
def convert(
    progress: Progress,
    source: Annotated[str, Option(_PATH_HELP, positional=True, metavar="SRC")],
    destination: Annotated[
        str, Option("A new folder, .safetensors file or URL.", positional=True, metavar="DST")
    ],
    format: Annotated[
        Literal["dcp", "safetensors", "orbax"] | None,
        Option("What to write. Default: safetensors if DST ends so, else the format of SRC."),
    ] = None,
    ranks: Annotated[
        int | None,
        Option("Split first axes this many ways. Default: as before for dcp, else 1.", metavar="N"),
    ] = None,
    mesh: Annotated[
        str | None, Option("The ranks as named axes, as dp=2,tp=4. Default: one, called ranks.")
    ] = None,
    layout: Annotated[
        list[str] | None,
        Option("As '*.o_proj.weight=*,tp'. The first match counts.", metavar="PATTERN=LAYOUT"),
    ] = None,
    select: _Select = None,
    drop: _Drop = None,
    rename: Annotated[
        list[str] | None, Option(r"As '^model\.='. Each applies in turn.", metavar="REGEX=TEXT")
    ] = None,
    cast: Annotated[
        list[str] | None,
        Option("All floats, or those that match. Applies scales.", metavar="[PATTERN=]DTYPE"),
    ] = None,
    rank_state: Annotated[
        Literal["keep", "drop"] | None,
        Option("What becomes of loader and RNG state when the number of ranks changes."),
    ] = None,
    max_file_size: Annotated[
        str | None, Option("Of one safetensors file in a folder. Default: 5GB.", metavar="SIZE")
    ] = None,
    max_memory: _Memory = "1GB",
    dry_run: Annotated[bool, Option("Show the plan and its cost, and write nothing.")] = False,
    overwrite: Annotated[bool, Option("Replace a checkpoint at DST.")] = False,
    no_sync: Annotated[bool, Option("Like cp, do not wait for the disk.")] = False,
    no_checksums: Annotated[bool, Option("Take bytes that fail their checksum.")] = False,
    follow_links: _Links = False,
    scheduler: Annotated[str | None, Option(SCHEDULER_HELP, metavar="ADDRESS")] = None,
    map: _Map = None,
    inverse: _Inverse = False,
    merge_adapter: Annotated[
        str | None, Option("Fold in the LoRA adapter that peft saved here.", metavar="PATH")
    ] = None,
    quantize: Annotated[
        Literal["fp8"] | None, Option("Write projections with a scale for each block of 128×128.")
    ] = None,
    unquantized: Annotated[
        list[str] | None, Option("Output weights that --quantize leaves.", metavar="PATTERN")
    ] = None,
    to: _To = None,
    config: _Config = None,
    variant: _Variant = None,
    vocab: Annotated[
        int | None, Option("Pad the embedding to N rows, for Megatron or MaxText.", metavar="N")
    ] = None,
    weights_only: Annotated[bool, Option("With --to, leave out the trainer's state.")] = False,
) -> Result:
    """Write a checkpoint in another format or layout. Run it again to resume after a kill."""
    from steplens.checkpoint.conversion.job import ConvertedEntry, ExecutionOptions, run_conversion
    from steplens.checkpoint.conversion.mapping import TargetOptions
    from steplens.checkpoint.conversion.planning import ConvertOptions
    from steplens.checkpoint.source import CheckpointSource
    from steplens.views.tensors import conversion_blocks

    loaded = CheckpointSource.open(source, None, follow_links, not no_checksums)
    target = TargetOptions(to, config, variant, vocab, weights_only)
    options = ConvertOptions(
        ranks=ranks,
        mesh=mesh,
        layouts=_parse_pairs("layout", layout, "PATTERN=LAYOUT"),
        select=select,
        drop=drop,
        rename=_parse_pairs("rename", rename, "REGEX=TEXT"),
        cast=_parse_pairs("cast", cast, "DTYPE", is_key_needed=False),
        rank_state=rank_state,
        max_file_size=max_file_size,
        tensor_map=target.tensor_map(_read_map(map, inverse), [loaded]),
        merge_adapter=merge_adapter,
        quantize=quantize,
        unquantized=unquantized,
    )
    execution = ExecutionOptions(max_memory, dry_run, overwrite, not no_sync, scheduler=scheduler)
    done = run_conversion(loaded, destination, format, options, execution, progress)
    scalars = {key: value for key, value in vars(done).items() if key not in ("rows", "notes")}
    blocks = partial(conversion_blocks, done)
    return Result.of_records(ConvertedEntry, done.rows, blocks, done.notes, scalars=scalars)


@operation("checkpoint verify", default_top=40)
def verify(
    progress: Progress,
    path: _Path,
    select: _Select = None,
    allow_nonfinite: Annotated[
        list[str] | None, Option("These may hold NaN and Inf, as masks do.", metavar="PATTERN")
    ] = None,
    max_memory: _Memory = "1GB",
    follow_links: _Links = False,
) -> Result:
    """Check coverage, copies, checksums, NaN and Inf. Exits 1 on a fault, 3 if any is unread."""
    from steplens.checkpoint.source import CheckpointSource
    from steplens.checkpoint.verification import Problem, run_verification
    from steplens.views.tensors import verification_blocks

    source = CheckpointSource.open(path, None, follow_links)
    outcome = run_verification(source, select, allow_nonfinite, max_memory, progress)
    scalars = {key: getattr(outcome, key) for key in ("ok", "entries", "bytes_read", "checksums")}
    return Result.of_records(
        Problem,
        outcome.problems,
        partial(verification_blocks, outcome),
        outcome.notes,
        scalars=scalars | {"unchecked": [vars(each) for each in outcome.unchecked]},
        failed=bool(outcome.problems),
        unconfirmed=bool(outcome.unchecked),
    )


@operation("checkpoint diff", default_top=40)
def diff(
    progress: Progress,
    first: _Path,
    second: _Path,
    select: _Select = None,
    drop: _Drop = None,
    rename: Annotated[
        list[str] | None, Option("Rename the first's entries beforehand.", metavar="REGEX=TEXT")
    ] = None,
    atol: Annotated[float | None, Option("Allow this absolute difference, and any dtypes.")] = None,
    rtol: Annotated[float | None, Option("Allow this share of the second's value.")] = None,
    max_memory: _Memory = "1GB",
    follow_links: _Links = False,
    map: _Map = None,
    inverse: _Inverse = False,
    to: _To = None,
    config: _Config = None,
    variant: _Variant = None,
) -> Result:
    """Compare two checkpoints of any formats bit for bit. Exits 1 if unequal, 3 if unread."""
    from steplens.checkpoint.comparison import DiffOptions, EntryDiff, run_diff
    from steplens.checkpoint.conversion.mapping import TargetOptions
    from steplens.checkpoint.source import CheckpointSource
    from steplens.views.tensors import diff_blocks

    a, b = (CheckpointSource.open(path, None, follow_links) for path in (first, second))
    tensor_map = TargetOptions(to, config, variant).tensor_map(_read_map(map, inverse), [a, b])
    renames = _parse_pairs("rename", rename, "REGEX=TEXT")
    rules = DiffOptions(select, drop, renames, atol, rtol, tensor_map)
    outcome = run_diff(a, b, rules, max_memory, progress)
    return Result.of_records(
        EntryDiff,
        outcome.differences,
        partial(diff_blocks, outcome, rules.is_exact),
        outcome.notes,
        scalars={"same": outcome.same, "compared": outcome.compared},
        failed=len(outcome.differences) > len(outcome.unchecked),
        unconfirmed=bool(outcome.unchecked),
    )


@operation(default_top=16)
def relayout(
    progress: Progress,
    shape: Annotated[str, Option("Of the tensor, as 4096x1024.", positional=True)],
    source: Annotated[str, Option("Its layout, as 'dp,*' or 'dp+tp,*'.", positional=True)],
    target: Annotated[str, Option("The layout wanted, as '*,tp'.", positional=True)],
    mesh: Annotated[str, Option("The devices, as dp=2,tp=4.", metavar="MESH")],
    to_mesh: Annotated[
        str | None, Option("Those of the target if they differ, as tp=4@8-11.", metavar="MESH")
    ] = None,
    dtype: Annotated[str, Option("Default: float32.", metavar="TYPE")] = "float32",
    max_temp: Annotated[
        str | None, Option("Cap what a device has in flight, as 64MiB.", metavar="SIZE")
    ] = None,
    per_node: Annotated[
        int | None, Option("Devices in a node, which share fast links.", metavar="N")
    ] = None,
    network_gb_s: Annotated[float, Option("For each device. Default: 50.", metavar="X")] = 50,
    link_gb_s: Annotated[float, Option("Within a node. Default: 300.", metavar="X")] = 300,
    latency_us: Annotated[float, Option("Of a round. Default: 10.", metavar="X")] = 10,
    by: Annotated[Literal["device", "transfer"], BY] = "device",
) -> Result:
    """Plan the move of a tensor from one layout to another, and estimate its cost."""
    from steplens.costs.transfers import LinkSpeeds, plan_cost
    from steplens.sharding import Layout, Mesh, Topology, plan_relayout
    from steplens.views import tensors as views

    links = LinkSpeeds(network_gb_s, link_gb_s, latency_us)
    layouts = Layout(source, Mesh(mesh)), Layout(target, Mesh(to_mesh or mesh))
    devices = 1 + max(max(layout.mesh.devices) for layout in layouts)
    if per_node is not None and per_node < 1:
        raise SteplensError(
            f"--per-node {per_node} holds no device; give how many share fast links"
        )
    topology = None if per_node is None else Topology.islands(-(-devices // per_node), per_node)
    cap = None if max_temp is None else parse_bytes(max_temp)
    if not re.fullmatch(r"([0-9]{1,15}([x×,][0-9]{1,15})*)?", shape):
        raise SteplensError(f"{shape!r} is no shape; write it as 4096x1024")
    sizes = [int(size) for size in re.findall("[0-9]+", shape)]
    plan = plan_relayout(sizes, dtype, *layouts, max_temp_bytes=cap, topology=topology)
    cost = plan_cost(plan, links)
    within_node = f" and {link_gb_s:g} within a node" if topology else ""
    assumed = (
        f"the time is modelled, not measured: {network_gb_s:g} GB/s for each device{within_node}, "
        f"{latency_us:g} µs a round, and no contention"
    )
    by_transfer = by == "transfer"
    columns = views.TRANSFER_COLUMNS if by_transfer else views.DEVICE_COLUMNS
    return Result(
        columns=[column.field for column in columns],
        rows=partial(views.transfer_rows if by_transfer else views.device_rows, plan),
        blocks=partial(views.relayout_blocks, plan, cost, by_transfer),
        notes=(Note("estimate", assumed, level="info"),) if plan.rounds else (),
        scalars={
            "bytes_moved": sum(plan.bytes_received),
            "network_bytes": cost.network_bytes,
            "temp_bytes": plan.temp_bytes,
            "transfers": len(plan.transfers),
            "rounds": plan.rounds,
            "collective": plan.collective,
            "estimated_ns": cost.time_ns,
        },
    )
