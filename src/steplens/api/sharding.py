"""The `relayout` command."""

import re
from functools import partial
from typing import Annotated, Literal

from steplens.api.analyses import BY
from steplens.api.operation import Option, operation
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.core.progress import Progress
from steplens.core.units import parse_bytes
from steplens.views.result import Result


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
    from steplens.views import relayout as views

    links = LinkSpeeds(network_gb_s, link_gb_s, latency_us)
    layouts = Layout(source, Mesh(mesh)), Layout(target, Mesh(to_mesh or mesh))
    devices = 1 + max(max(layout.mesh.devices) for layout in layouts)
    if per_node is not None and per_node < 1:
        raise SteplensError(
            f"--per-node {per_node} holds no device; give how many share fast links"
        )
    topology = None if per_node is None else Topology.islands(-(-devices // per_node), per_node)
    cap = None if max_temp is None else parse_bytes(max_temp)
    plan = plan_relayout(
        _parse_shape(shape), dtype, *layouts, max_temp_bytes=cap, topology=topology
    )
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


def _parse_shape(text: str) -> list[int]:
    if not re.fullmatch(r"([0-9]{1,15}([x×,][0-9]{1,15})*)?", text):
        raise SteplensError(f"{text!r} is no shape; write it as 4096x1024")
    return [int(size) for size in re.findall("[0-9]+", text)]
