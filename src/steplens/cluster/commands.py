"""The commands about clusters. Importing this loads nothing heavy."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from steplens.api.declaration import About, Answer, Request, operation, tool
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.core.progress import Progress
from steplens.core.training import Precision, Recompute, Schedule, SoftwareName

if TYPE_CHECKING:
    from steplens.cluster import Hardware, StepEstimate, Transformer

_USUAL_SEQ_LEN = 4096
_USUAL_TOKENS = 2**22


_On = Annotated[str, About("A name such as 64xh100, or a TOML spec file.", metavar="CLUSTER")]
_PerNode = Annotated[int | None, About("Devices in a node.", metavar="N")]
_Link = Annotated[float | None, About("One-way, for each device within a node.", metavar="X")]
_Network = Annotated[float | None, About("One-way, for each device between nodes.", metavar="X")]
_Pin = Annotated[int | None, About("Pin this choice. Default: search.", metavar="N")]


@tool("plan", default_top=10)
def plan(
    progress: Progress,
    config: Annotated[Path, About("A Hugging Face config.json, or its folder.", positional=True)],
    on: _On,
    seq_len: Annotated[
        int | None, About("Default: 4096, or the model's limit if lower.", metavar="N")
    ] = None,
    global_batch: Annotated[
        int | None, About("Sequences in a step. Default: about 4M tokens.", metavar="N")
    ] = None,
    precision: Annotated[Precision, About("Default: bf16.")] = "bf16",
    software: Annotated[
        SoftwareName, About("Whose speeds and memory habits to assume. Default: megatron.")
    ] = "megatron",
    dp: _Pin = None,
    tp: _Pin = None,
    pp: _Pin = None,
    cp: _Pin = None,
    ep: _Pin = None,
    zero: _Pin = None,
    micro_batch: _Pin = None,
    chunks: _Pin = None,
    recompute: Annotated[Recompute | None, About("Pin it.")] = None,
    schedule: Annotated[Schedule | None, About("Pin it.")] = None,
    per_node: _PerNode = None,
    link_gb_s: _Link = None,
    network_gb_s: _Network = None,
    price_per_hour: Annotated[float | None, About("Of one device.", metavar="X")] = None,
) -> Answer:
    """Find the fastest way to train a transformer on a cluster, among those that fit."""
    from steplens import cluster

    links = {"link_gb_s": link_gb_s, "network_gb_s": network_gb_s, "price_per_hour": price_per_hour}
    hardware = cluster.Hardware.of(on, per_node=per_node, link=None, **links)
    model = cluster.Transformer.from_config(config)
    degrees = {"dp": dp, "tp": tp, "pp": pp, "cp": cp, "ep": ep, "zero": zero, "chunks": chunks}
    pins = {"micro_batch": micro_batch, "recompute": recompute, "schedule": schedule}
    return planned(hardware, model, seq_len, global_batch, precision, software, degrees | pins)


def planned(
    hardware: "Hardware",
    model: "Transformer",
    seq_len: int | None,
    global_batch: int | None,
    precision: Precision,
    software: SoftwareName,
    pins: Mapping[str, Any],
) -> Answer:
    from steplens import cluster
    from steplens.views.plan import plan_view

    notes = []
    if seq_len is None:
        seq_len = min(model.max_seq_len or _USUAL_SEQ_LEN, _USUAL_SEQ_LEN)
        notes.append(Note("assumed", f"--seq-len {seq_len} is assumed", level="info"))
    if global_batch is None:
        # A multiple of the devices, which every data-parallel size divides.
        count = hardware.count or 1
        global_batch = count * max(round(_USUAL_TOKENS / max(seq_len, 1) / count), 1)
        notes.append(Note("assumed", f"--global-batch {global_batch} is assumed", level="info"))
    training = cluster.Training(
        seq_len=seq_len, global_batch=global_batch, precision=precision, software=software
    )
    found = cluster.plan(hardware, model, training, **pins)
    rows = [_plan_row(row, found.usable_bytes) for row in found.rows]
    extra = {
        "cluster": str(hardware),
        "parameters": model.parameters,
        "active_parameters": model.active_parameters,
        "seq_len": seq_len,
        "global_batch": global_batch,
        "peak_tflops": hardware.device.required_tflops(precision.replace("fp8", "bf16")),
        "usable_bytes": found.usable_bytes,
        "recipe": found.best and vars(cluster.recipe(model, training, found.best.parallelism)),
    }
    told = tuple(sorted([*notes, *found.notes], key=lambda note: note.level != "warning"))
    return Answer(list(rows[0]), lambda: rows, partial(plan_view, rows, extra), told, extra=extra)


@operation()
def predict(
    request: Request,
    on: _On,
    source: Annotated[
        str | None, About("Where it was recorded. Default: what the trace says.", metavar="CLUSTER")
    ] = None,
    per_node: _PerNode = None,
    link_gb_s: _Link = None,
    network_gb_s: _Network = None,
    output: Annotated[
        Path | None,
        About("Also write the predicted steps, as export would.", short="-o", is_local=True),
    ] = None,
    overwrite: Annotated[bool, About("Replace the output.", is_local=True)] = False,
) -> Answer:
    """What a recorded step would take on other devices or links, or on more of them."""
    from steplens.cluster._predictions.prediction import Part, predict_dataset
    from steplens.devices.hardware import Hardware, named
    from steplens.export.run import export
    from steplens.views.prediction import prediction_view

    read = named if request.budget else Hardware.of
    links = {"link_gb_s": link_gb_s, "network_gb_s": network_gb_s}
    target = Hardware.of(read(on), per_node=per_node, link=None, **links)
    found = predict_dataset(request.dataset, target, None if source is None else read(source))
    rows, hidden = list(map(vars, found.rows)), ("rows", "notes", "_replayed")
    extra = {name: value for name, value in vars(found).items() if name not in hidden}
    if output:
        if found.run is None:
            raise SteplensError(f"nothing is written to {output}: {found.notes[0].message}")
        path = output.expanduser()
        export(found.run._dataset, path, None, None, overwrite, request.progress, request.dataset)
    view = partial(prediction_view, rows, extra)
    return Answer.of_records(Part, found.rows, view, found.notes, extra=extra)


def _plan_row(step: "StepEstimate", usable: int | None) -> dict[str, Any]:
    nested = ("parallelism", "memory", "first_stage", "last_stage")
    own = {name: value for name, value in vars(step).items() if name not in nested}
    over = None if usable is None else max(step.peak_bytes - usable, 0)
    return vars(step.parallelism) | own | vars(step.memory) | {"over_bytes": over}
