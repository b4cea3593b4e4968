"""Messages among JAX processes, through the coordinator's key-value store."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import jax
from jax._src.distributed import global_state

from steplens.sharding._agreement import Answers, PollCounter, StoreGroup, absent_error, group_ranks


def store_group(device_ids: Iterable[int], timeout: float) -> StoreGroup:
    """A group of the processes of these devices, or of this one alone if it has none of them."""
    wanted = set(device_ids)
    process = jax.process_index()
    members = {device.process_index for device in jax.devices() if device.id in wanted}
    ranks = tuple(sorted(members)) if process in members else (process,)
    return StoreGroup(process, ranks, partial(_poll, timeout))


@lru_cache(maxsize=1)
def poll_counter(client: Any) -> PollCounter:
    return PollCounter()


def _poll(timeout: float, members: tuple[int, ...], text: str) -> Answers:
    with poll_counter(global_state.client).next(members) as (name, turn):
        key, earlier = (f"steplens/{name}/{turn - back}" for back in (0, 1))
        return _all_gather(key, earlier, timeout, members, text)


def _all_gather(
    key: str, earlier: str, timeout: float, members: tuple[int, ...], text: str
) -> Answers:
    client = global_state.client
    process = jax.process_index()
    client.key_value_set(f"{key}/{process}", text)

    def read_texts() -> dict[int, str]:
        return {int(path.rpartition("/")[2]): line for path, line in client.key_value_dir_get(key)}

    try:
        client.wait_at_barrier(key, int(timeout * 1000), list(members))
    except jax.errors.JaxRuntimeError as error:
        raise absent_error(
            sorted(set(members) - read_texts().keys()) or [process], timeout
        ) from error
    # Everyone has now read the one before.
    client.key_value_delete(f"{earlier}/{process}")
    return group_ranks(read_texts().items())
