"""What a kernel of `batch_isend_irecv` moves.

NCCL launches it when the batch closes, after the ops that describe its sends and receives have
ended, so it lies inside none of them.
"""

from typing import Any

import numpy as np

from steplens.core.arrays import Ints, follow
from steplens.store.args import decode_args
from steplens.store.schema import Args, Events, Kind


def batched_calls(
    events: Events, args: Args, kernels: Ints, wanted: Ints
) -> list[list[dict[str, Any]]]:
    """For some of the collectives, the transfers since their thread last launched another."""
    ops = events.of_kind(Kind.OP)
    ops = ops[events.name.take(ops).where("record_param_comms".__eq__)]
    texts = args.json.take(events.args[ops])
    is_transfer = texts.where(lambda t: decode_args(t).get("Collective name") in ("send", "recv"))
    launches = np.unique(events.launch[kernels])
    launches = launches[launches >= 0]
    # Events are in order of thread and time. A transfer of its own has its launch inside it.
    closer = follow(launches, np.searchsorted(launches, ops))
    is_batched = is_transfer & (closer >= 0) & (events.track[closer] == events.track[ops])
    is_batched &= events.start_ns[closer] >= events.spans(ops)[1]
    decoded = {code: decode_args(texts.values[code]) for code in texts.used().tolist()}
    batches: dict[int, list[dict[str, Any]]] = {}
    for launch, code in zip(
        closer[is_batched].tolist(), texts.codes[is_batched].tolist(), strict=True
    ):
        batches.setdefault(launch, []).append(decoded[code])
    return [batches.get(launch, []) for launch in events.launch[kernels[wanted]].tolist()]
