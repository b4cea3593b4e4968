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
    client = global_state.client
    process = jax.process_index()

    def read_texts(key: str) -> dict[int, str]:
        return {int(path.rpartition("/")[2]): line for path, line in client.key_value_dir_get(key)}

    with poll_counter(client).next(members) as (name, turn):
        key = f"steplens/{name}/{turn}"
        client.key_value_set(f"{key}/{process}", text)
        try:
            client.wait_at_barrier(key, int(timeout * 1000), list(members))
        except jax.errors.JaxRuntimeError as error:
            absent = sorted(set(members) - read_texts(key).keys())
            raise absent_error(absent or [process], timeout) from error
        # Everyone has now read the one before.
        client.key_value_delete(f"steplens/{name}/{turn - 1}/{process}")
        return group_ranks(read_texts(key).items())
