"""From one rank's arguments to jobs and plans that all ranks agree on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from steplens.sharding import _agreement
from steplens.sharding._agreement import Answers, Party
from steplens.sharding._call import Options, choose_targets, concerning, require_all_used
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._mesh import Mesh
from steplens.sharding._plan import Plan
from steplens.sharding._pytorch import convert
from steplens.sharding._pytorch.jobs import Held, job_of, read_held, signature_of
from steplens.sharding._pytorch.moving import Job, plans_of
from steplens.sharding._pytorch.world import world

_MAX_READINGS = 256


@dataclass(frozen=True)
class Call:
    tensors: Mapping[str, Any] | None
    """None on a rank that only receives."""
    targets: Mapping[str, Any]
    outs: Mapping[str, Any]
    options: Options
    party: Party


@dataclass(frozen=True)
class Ready:
    tensors: list[Any]
    jobs: list[Job]
    plans: list[list[Plan]]


def agreed(call: Call, others: Mapping[str, Any]) -> Ready:
    """Ranks without tensors first learn of them from the others."""
    options, party = call.options, call.party
    if not options.check and options.source is None:
        party = replace(party, members=(party.rank,))
    ready, said = (None, None) if call.tensors is None else _attempt(call, None, others)
    answers = party.gather(said)
    _agreement.require_no_refusal(answers)
    if any(answer is None for answer, _ in answers):
        told = next((answer for answer, _ in answers if answer and "held" in answer), None)
        if told is None:
            raise ShardingError(f"no rank passed tensors; those of {options.source} must")
        if call.tensors is None:
            ready, said = _attempt(call, told["held"], told["others"])
        answers = party.gather(said)
    _agreement.require_agreement(answers)
    assert ready is not None
    _make_device_meshes(answers, call.party if options.check else None)
    return replace(ready, jobs=[_with_device_mesh(job) for job in ready.jobs])


def _attempt(
    call: Call, heard: Mapping[str, Any] | None, others: Any
) -> tuple[Ready | None, dict[str, Any]]:
    """This rank's reading of the call and its statement, or its reason to refuse."""
    key, readings = _signature(call, others), world().readings
    if key in readings:
        ready, said = readings[key]
        return replace(ready, tensors=[(call.tensors or {})[job.name] for job in ready.jobs]), said
    try:
        ready = _read(call, heard, others)
    except (ShardingError, ShardingTypeError) as error:
        return None, _agreement.refusal(error)
    facts = {
        job.name: {
            "shape": str(job.shape),
            "type": f"{job.dtype} on {job.device_type}",
            "source": str(job.source),
            "target": str(job.target),
        }
        for job in ready.jobs
    }
    said = _agreement.statement(facts, call.options)
    said["lacks"] = sorted(
        {(str(j.target.layout.mesh), j.device_type) for j in ready.jobs if _lacks(j)}
    )
    if call.options.source is not None:
        pairs = zip(ready.jobs, ready.tensors, strict=True)
        said["held"] = {j.name: Held(tensor, j.shape, j.source).describe() for j, tensor in pairs}
        said["others"] = sorted(others)
    if key is not None and not said["lacks"]:
        if len(readings) >= _MAX_READINGS:
            readings.clear()
        readings[key] = Ready([], list(map(_with_device_mesh, ready.jobs)), ready.plans), said
    return ready, said


def _signature(call: Call, others: Iterable[str]) -> object:
    """All that a reading depends on, since a training loop makes the same calls every step."""
    if call.tensors is None or call.outs:
        return None
    parts = [*call.tensors.items(), *call.targets.items()]
    each = tuple((name, signature_of(value)) for name, value in parts)
    is_known = all(own is not None for _, own in each)
    is_plain = isinstance(call.options.max_temp_bytes, int | None)
    options = replace(call.options, dtype=str(call.options.dtype))
    return (each, tuple(others), options, call.party.members) if is_known and is_plain else None


def _read(call: Call, heard: Mapping[str, Any] | None, others: Any) -> Ready:
    options, tensors = call.options, call.tensors or {}
    names = sorted(tensors if heard is None else heard)
    require_all_used([*names, *others], call.targets)
    if unknown := call.outs.keys() - {*names, *others}:
        raise ShardingError(f"`out` has {min(unknown)!r}, which no rank sends; leave it out")
    holders = set(call.party.members if options.source is None else options.source.devices)
    found, jobs = [], []
    for name, wanted in choose_targets(names, call.targets).items():
        with concerning(name):
            if heard is None:
                held = read_held(tensors[name], wanted, holders, options)
            elif call.party.rank in (held := Held.heard_of(heard[name])).placing.layout.mesh:
                raise ShardingError(f"it passed None, but holds a shard of {held.placing}")
            found.append(held.tensor)
            jobs.append(job_of(name, held, wanted, call.outs.get(name), holders, options))
    return Ready(found, jobs, plans_of(jobs, options))


def _needs_device_mesh(job: Job) -> bool:
    return job.out is None and bool(job.target.placements) and job.target.device_mesh is None


def _lacks(job: Job) -> bool:
    mesh = job.target.layout.mesh
    return _needs_device_mesh(job) and convert.known_device_mesh(mesh, job.device_type) is None


def _make_device_meshes(answers: Answers, party: Party | None) -> None:
    for mesh, device_type in sorted({tuple(pair) for said, _ in answers for pair in said["lacks"]}):
        if party is None or len(party.members) < dist.get_world_size():
            raise ShardingError(
                f"the mesh {mesh} has no process groups yet, and making them takes the whole "
                "world; call its to_device_mesh() on every rank first"
            )
        convert.new_device_mesh(Mesh(mesh), device_type)


def _with_device_mesh(job: Job) -> Job:
    if not _needs_device_mesh(job):
        return job
    device_mesh = convert.known_device_mesh(job.target.layout.mesh, job.device_type)
    return replace(job, target=replace(job.target, device_mesh=device_mesh))
