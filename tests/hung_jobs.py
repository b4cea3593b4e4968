"""A plain simulation of a job that hangs, and the flight records that its ranks would dump.

Each rank has a host, which issues calls until a sync, and a device, which runs them in order. A
collective ends when every member's device is in it, and a transfer when both ends have been posted.
"""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.formats import EPOCH_NS

FAULTS = ("none", "host", "gpu_error", "gpu_stall", "killed", "size", "operation", "order")


@dataclass
class Op:
    name: str
    """A collective, `send`, `recv`, `wait` for an earlier transfer, or `sync`."""
    group: tuple[str, tuple[int, ...]] | None = None
    peer: int | None = None
    size: int = 1024
    awaited: "Op | None" = None
    number: int = 0
    key: tuple = ()
    """The same on all ranks of one collective or transfer."""

    @property
    def is_transfer(self):
        return self.name in ("send", "recv")


@dataclass
class Job:
    rng: random.Random
    programs: dict[int, list[Op]]
    groups: list[tuple[str, tuple[int, ...]]]
    issued: Counter = field(default_factory=Counter)
    """By rank, how many of its ops the host is past."""
    at: Counter = field(default_factory=Counter)
    """Likewise for the device."""
    host_stops: dict[int, int] = field(default_factory=dict)
    device_stops: dict[int, int] = field(default_factory=dict)
    record_stops: dict[int, int] = field(default_factory=dict)
    """After a GPU error no event can be queried, so every later call stays scheduled."""
    killed: set[int] = field(default_factory=set)
    posted: dict[tuple, set[int]] = field(default_factory=lambda: defaultdict(set))


def training_job(rng):
    tp, pp, dp = rng.choice([(2, 1, 2), (4, 1, 2), (2, 2, 2), (1, 3, 2), (2, 3, 1), (1, 1, 5)])
    ranks = {place: n for n, place in enumerate(itertools.product(*map(range, (pp, dp, tp))))}
    has_experts, posts_early, syncs = (rng.random() < 0.5 for _ in range(3))
    programs, groups = {}, {}
    for place, rank in ranks.items():

        def along(kind, *axes, place=place):
            fixed = [axis for axis in range(3) if axis not in axes]
            own = tuple(n for p, n in ranks.items() if all(p[a] == place[a] for a in fixed))
            return groups.setdefault((kind, own), (kind, own))

        world, pipeline = along("default_pg", 0, 1, 2), along("pp", 0)
        tensor, data, expert = along("tp", 2), along("dp", 1), along("ep", 1, 2)
        ops = programs[rank] = []
        for _ in range(4):
            for direction in (1, -1):
                source, target = (
                    ranks.get((place[0] + d * direction, *place[1:])) for d in (-1, 1)
                )
                if direction == 1 and posts_early and target is not None:
                    ops.append(early := Op("recv", pipeline, target))
                if source is not None:
                    if direction == 1 or not posts_early:
                        ops.append(early := Op("recv", pipeline, source))
                        ops.append(Op("wait", awaited=early))
                    else:
                        receives = (op for op in reversed(ops) if op.name == "recv")
                        ops.append(
                            Op("wait", awaited=next(o for o in receives if o.peer == source))
                        )
                for _ in range(2):
                    ops += [Op("_all_gather_base", tensor), Op("_reduce_scatter_base", tensor)]
                    if has_experts:
                        ops += [Op("sync")] if syncs else []
                        ops.append(Op("all_to_all", expert, size=rng.randrange(1, 99)))
                if target is not None:
                    ops += [send := Op("send", pipeline, target), Op("wait", awaited=send)]
            ops += [Op("all_reduce", data), Op("all_reduce", world), Op("sync")]
        ops[:] = [op for op in ops if not op.group or len(op.group[1]) > 1]
    return Job(rng, programs, [group for group in groups if len(group[1]) > 1])


def inject(job, fault, rank):
    """Returns whether the fault has a place in this job."""
    ops = job.programs[rank]
    middle = range(len(ops) // 4, len(ops) * 3 // 4)
    places = [at for at in middle if ops[at].group and not ops[at].is_transfer]
    if fault in ("size", "operation"):
        # Of two ranks that disagree, either could be right.
        places = [at for at in places if len(ops[at].group[1]) > 2 and ops[at].name != "all_to_all"]
    if fault == "order":
        places = [
            at
            for at in places
            if at + 1 in places
            and ops[at].group != ops[at + 1].group
            and len(set(ops[at].group[1]) & set(ops[at + 1].group[1])) > 2
        ]
    if not places:
        return False
    at = job.rng.choice(places)
    if fault in ("host", "killed"):
        job.host_stops[rank] = job.rng.choice([a for a in middle if ops[a].group])
        job.killed |= {rank} if fault == "killed" else set()
    elif fault == "gpu_error":
        job.record_stops[rank] = at
        job.host_stops[rank] = at + job.rng.randrange(2, 9)
    elif fault == "gpu_stall":
        job.device_stops[rank] = at
    elif fault == "size":
        ops[at].size += 1
    elif fault == "operation":
        ops[at].name = "reduce"
    elif fault == "order":
        ops[at], ops[at + 1] = ops[at + 1], ops[at]
    return True


def run(job):
    sizes = defaultdict(set)
    for rank, ops in job.programs.items():
        counts = Counter()
        for op in (op for op in ops if op.group):
            counts[op.group, op.is_transfer] += 1
            op.number = counts[op.group, op.is_transfer]
            op.key = (op.group, op.number)
            if op.is_transfer:
                pair = (rank, op.peer) if op.name == "send" else (op.peer, rank)
                counts[pair] += 1
                op.key = (pair, counts[pair])
            elif op.name != "all_to_all":
                sizes[op.key].add((op.name, op.size))
    job.broken = {key for key, own in sizes.items() if len(own) > 1}
    while any([_advance(job, rank) for rank in job.programs]):  # noqa: C419
        pass


def _has_ended(job, op):
    needed = 2 if op.is_transfer else len(op.group[1])
    return len(job.posted[op.key]) == needed and op.key not in job.broken


def _advance(job, rank):
    ops, before = job.programs[rank], (job.issued[rank], job.at[rank])
    while job.issued[rank] < min(len(ops), job.host_stops.get(rank, len(ops))):
        if ops[job.issued[rank]].name == "sync" and job.at[rank] < job.issued[rank]:
            break
        job.issued[rank] += 1
    has_posted = False
    while job.at[rank] < min(job.issued[rank], job.device_stops.get(rank, len(ops))):
        op = ops[job.at[rank]]
        if op.group and rank not in job.posted[op.key]:
            job.posted[op.key].add(rank)
            has_posted = True
        blocker = op.awaited or (op if op.group and not op.is_transfer else None)
        if blocker and not _has_ended(job, blocker):
            break
        job.at[rank] += 1
    return has_posted or before != (job.issued[rank], job.at[rank])


def dump(job, rank, *, timed=False, only_open=False, room=2000, batched=False, own_names=False):
    groups = [group for group in job.groups if rank in group[1]]
    shift = 100 * rank if own_names else 0
    names = {group: str(job.groups.index(group) + shift) for group in groups}
    # A rank numbers the groups that it makes, and not all make the same ones.
    ids = {group: at + (rank % 3 == 0 and at > 0) for at, group in enumerate(groups)}
    entries, status, counts = [], {}, Counter()
    for at, op in enumerate(job.programs[rank][: job.issued[rank]]):
        if not op.group:
            continue
        state = "started" if timed and rank in job.posted[op.key] else "scheduled"
        state = "completed" if _has_ended(job, op) else state
        state = "scheduled" if at >= job.record_stops.get(rank, at + 1) else state
        counts[op.group, op.is_transfer] = op.number
        own = status.setdefault(str(ids[op.group]), {"last_completed_collective": -1})
        own["last_enqueued_collective"] = op.number
        own["last_completed_collective"] = (
            op.number if state == "completed" else own["last_completed_collective"]
        )
        name = op.name
        if op.is_transfer:
            here, there = map(op.group[1].index, (rank, op.peer))
            name += f" {here}{'->' if op.name == 'send' else '<-'}{there}"
        entry = {
            "pg_id": ids[op.group],
            "process_group": (names[op.group], op.group[0]),
            "collective_seq_id": counts[op.group, False],
            "p2p_seq_id": counts[op.group, True],
            "is_p2p": op.is_transfer,
            "profiling_name": f"nccl:{name}",
            "input_sizes": [[op.size]],
            "output_sizes": [[op.size]],
            "input_dtypes": ["Float"],
            "state": state,
            "retired": state == "completed",
        }
        if op.is_transfer and batched:
            entries.append(entry | {"state": "scheduled", "retired": False})
            entry = entry | {"profiling_name": "nccl:coalesced", "input_sizes": []}
        entries.append(entry)
    for number, entry in enumerate(entries):
        entry |= {"record_id": number, "time_created_ns": EPOCH_NS + 1000 * number}
    entries = [e for e in entries[-room:] if not only_open or e["state"] != "completed"]
    config = {names[g]: {"name": names[g], "desc": g[0], "ranks": str(list(g[1]))} for g in groups}
    return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}
