"""Compiles plans into one program over the devices of both meshes, and runs it.

`jax.device_put` takes most relayouts through the host, and XLA's own choice of collectives moves
bytes that are not needed. Here devices exchange exactly the plan's boxes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from steplens.core import jax_compat
from steplens.core.arrays import Ints
from steplens.sharding._layout import Layout, Shape
from steplens.sharding._plan import Plan
from steplens.sharding._transfers import Action, Transfer
from steplens.sharding._xla.convert import jax_devices

_KEPT_ROUND = -1
_AXIS = "device"
_STACKED = PartitionSpec(_AXIS)


@dataclass
class _Permute:
    """One `ppermute` of boxes of one shape. A device is numbered by its index in `plan.devices`."""

    shape: Shape
    action: Action
    read_at: Ints
    """The box's offset in the local shard, by device and dimension, as is `write_at`."""
    write_at: Ints
    receiver_of: dict[int, int] = field(default_factory=dict)
    receivers: set[int] = field(default_factory=set)


def _steps_by_round(plan: Plan) -> dict[int, list[_Permute]]:
    """Puts each transfer in the first step of its round in which both its ends are free."""
    index_of = {device: index for index, device in enumerate(plan.devices)}
    source, target = (_shard_origins(plan, layout) for layout in (plan.source, plan.target))
    transfers = plan.transfers
    if not plan.source.partial:
        # Whole rotations fill a step each.
        shift = (transfers.receiver - transfers.sender) % (plan.devices[-1] + 1)
        transfers = transfers.where(np.argsort(shift, kind="stable"))
    rounds: dict[int, list[_Permute]] = {}
    # Terms of one box must be added in the plan's order.
    earliest: dict[tuple[int, ...], int] = {}
    for transfer in (*plan.kept, *transfers):
        sender = index_of[transfer.sender]
        receiver = index_of[transfer.receiver]
        number = _KEPT_ROUND if sender == receiver else transfer.round
        start = [part.start for part in transfer.slices]
        steps = rounds.setdefault(number, [])
        box = (number, receiver, *start)
        index = _free_step(steps, earliest.get(box, 0), transfer, sender, receiver, source)
        step = steps[index]
        earliest[box] = index + 1
        step.read_at[sender] = start - (target if transfer.action == "forward" else source)[sender]
        step.write_at[receiver] = start - target[receiver]
        step.receiver_of[sender] = receiver
        step.receivers.add(receiver)
    return rounds


def _free_step(
    steps: list[_Permute], first: int, transfer: Transfer, sender: int, receiver: int, like: Ints
) -> int:
    """The index of the first step from `first`, perhaps a new one, that can take the transfer."""
    shape = tuple(part.stop - part.start for part in transfer.slices)
    for index, step in enumerate(steps[first:], first):
        is_free = sender not in step.receiver_of and receiver not in step.receivers
        if is_free and (step.shape, step.action) == (shape, transfer.action):
            return index
    steps.append(_Permute(shape, transfer.action, np.zeros_like(like), np.zeros_like(like)))
    return len(steps) - 1


def _shard_origins(plan: Plan, layout: Layout) -> Ints:
    origins = np.zeros((len(plan.devices), layout.rank), np.int64)
    origins[np.searchsorted(plan.devices, layout.mesh.devices)] = layout._boxes(plan.shape)[0]
    return origins


def run(arrays: Sequence[Any], plans: tuple[Plan, ...], may_copy: bool) -> list[dict[int, Any]]:
    """Each tensor's new shards on this process, by device id. All plans have the same devices.

    `may_copy` allows a collective that needs more temporary memory than a plan's cap.
    """
    mesh = jax.sharding.Mesh(np.array(jax_devices(plans[0].devices)), (_AXIS,))
    if not mesh.local_devices:
        return [{} for _ in plans]
    with jax_compat.without_mesh():
        inputs = [_stack(array, plan, mesh) for array, plan in zip(arrays, plans, strict=True)]
        outputs = compiled(plans, mesh, may_copy)(*inputs)
        return [
            {
                shard.device.id: shard.data if plan.shape else shard.data.reshape(())
                for shard in output.addressable_shards
            }
            for output, plan in zip(outputs, plans, strict=True)
        ]


@lru_cache(maxsize=256)
def compiled(plans: tuple[Plan, ...], mesh: Any, may_copy: bool) -> Any:
    body = partial(_on_one_device, plans, may_copy)
    mapped = jax.shard_map(body, mesh=mesh, in_specs=_STACKED, out_specs=_STACKED, check_vma=False)
    return jax.jit(mapped)


def _stack(array: Any, plan: Plan, mesh: Any) -> Any:
    """The shards end to end as one array, without a copy. A device that has none gets a blank."""
    first, *rest = shape = _shard_shape(plan.source, plan.shape) or (1,)
    by_device = {shard.device: shard.data for shard in array.addressable_shards}
    pieces = [
        by_device[device].reshape(shape)
        if device in by_device
        else jnp.empty(shape, array.dtype, device=device)
        for device in mesh.local_devices
    ]
    sharding = NamedSharding(mesh, _STACKED)
    return jax.make_array_from_single_device_arrays((first * mesh.size, *rest), sharding, pieces)


def _shard_shape(layout: Layout, shape: Shape) -> Shape:
    return tuple(size // layout.num_shards(dim) for dim, size in enumerate(shape))


def _on_one_device(plans: Sequence[Plan], may_copy: bool, *shards: Any) -> list[Any]:
    """The body of the program: from one device's source shards to its target shards."""
    sources = []
    targets = []
    merged: dict[int, dict[tuple[Any, ...], list[tuple[int, _Permute]]]] = {}
    for tensor, (plan, shard) in enumerate(zip(plans, shards, strict=True)):
        source = shard.reshape(_shard_shape(plan.source, plan.shape)).astype(plan.dtype)
        if jnp.issubdtype(source.dtype, jnp.floating) and not plan.source.partial:
            # XLA may widen and narrow small floats, which rewrites a NaN.
            source = source.view(f"uint{jnp.finfo(source.dtype).bits}")
        sources.append(source)
        if plan.collective and (may_copy or plan._collective_fits):
            targets.append(_run_collective(plan, source))
            continue
        targets.append(jnp.zeros(_shard_shape(plan.target, plan.shape), source.dtype))
        for number, steps in _steps_by_round(plan).items():
            for index, step in enumerate(steps):
                key = (index, source.dtype.name, tuple(sorted(step.receiver_of.items())))
                merged.setdefault(number, {}).setdefault(key, []).append((tensor, step))
    for number in sorted(merged):
        for key in sorted(merged[number]):
            _permute(merged[number][key], sources, targets, number == _KEPT_ROUND)
        # Or the compiler could start all rounds at once, with buffers for all.
        sources, targets = lax.optimization_barrier((sources, targets))
    results = (target.view(plan.dtype) for target, plan in zip(targets, plans, strict=True))
    return [jnp.atleast_1d(result) for result in results]


def _permute(
    steps: list[tuple[int, _Permute]], sources: list[Any], targets: list[Any], is_local: bool
) -> None:
    """Runs the steps as one message for each pair of devices, with a box of every tensor."""
    rank = lax.axis_index(_AXIS)
    first = steps[0][1]
    boxes = [
        lax.dynamic_slice(
            (targets if step.action == "forward" else sources)[tensor],
            jnp.asarray(step.read_at)[rank],
            step.shape,
        )
        for tensor, step in steps
    ]
    if not is_local:
        message = jnp.concatenate([box.ravel() for box in boxes])
        message = lax.ppermute(message, _AXIS, list(first.receiver_of.items()))
        boxes = jnp.split(message, list(accumulate(box.size for box in boxes[:-1])))
    receives = jnp.asarray([i in first.receivers for i in range(len(first.read_at))])[rank]
    for box, (tensor, step) in zip(boxes, steps, strict=True):
        at = jnp.asarray(step.write_at)[rank]
        old = lax.dynamic_slice(targets[tensor], at, step.shape)
        new = box.reshape(step.shape)
        new = lax.select(receives, old + new if step.action == "reduce" else new, old)
        targets[tensor] = lax.dynamic_update_slice(targets[tensor], new, at)


def _run_collective(plan: Plan, shard: Any) -> Any:
    collective = plan.collective
    assert collective is not None
    groups = np.searchsorted(plan.devices, plan.source.mesh.groups(*collective.axes)).tolist()
    gathered = collective.gathered_dim
    scattered = collective.scattered_dim
    keywords = {"axis_index_groups": groups, "tiled": True}
    match collective.kind:
        case "all_gather":
            return lax.all_gather(shard, _AXIS, axis=gathered, **keywords)
        case "all_to_all":
            return lax.all_to_all(shard, _AXIS, scattered, gathered, **keywords)
        case "reduce_scatter":
            return lax.psum_scatter(shard, _AXIS, scatter_dimension=scattered, **keywords)
        case "all_reduce":
            return lax.psum(shard, _AXIS, axis_index_groups=groups)
