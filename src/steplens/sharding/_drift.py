"""Finds copies whose bits have come to differ, and restores them from the majority."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from steplens.sharding._calls import DEFAULT_TIMEOUT_S, check_timeout, describe_tensor, group_ranks
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout, replicated_on
from steplens.sharding._mesh import name_ids
from steplens.sharding._variable import ReplicatedVariable
from steplens.sharding.frameworks import backend, framework_of


@dataclass(frozen=True, order=True)
class Drift:
    """Copies that differ. A replica is a rank, a JAX device id, or a variable's copy index."""

    name: str
    replicas: tuple[int, ...]
    """The replicas that differ from the majority, or all of them if there is no majority."""
    majority: tuple[int, ...]
    """The replicas that agree, if they are more than half. Otherwise empty."""

    def __str__(self) -> str:
        subject = describe_tensor(self.name)
        drifted = name_ids("replica", self.replicas)
        if not self.majority:
            return f"{subject} differs among {drifted}, with no majority"
        return f"{subject} differs on {drifted} from {name_ids('replica', self.majority)}"


def find_drift(
    tensors: Any, *, ranks: Iterable[int] | None = None, timeout: float = DEFAULT_TIMEOUT_S
) -> list[Drift]:
    """Compares checksums of all copies of a tensor, `ReplicatedVariable`, state dict or module.

    The layout of a DTensor or JAX array says which shards are copies. A plain PyTorch tensor is
    compared across `ranks`, by default all. Each of them calls, and gets the same answer.
    """
    within, across = _find(tensors, ranks, check_timeout(timeout))
    return sorted([*within, *across])


def repair_drift(
    tensors: Any, *, ranks: Iterable[int] | None = None, timeout: float = DEFAULT_TIMEOUT_S
) -> Any:
    """Overwrites drifted copies from the majority, and returns the tensors.

    JAX arrays are replaced, the others written in place. Without a majority for all, none changes.
    """
    ranks = None if ranks is None else list(ranks)
    within, across = _find(tensors, ranks, check_timeout(timeout))
    if tie := next((drift for drift in (*within, *across) if not drift.majority), None):
        raise ShardingError(f"{tie}; restore it from a checkpoint, or assign the right copy")
    variables = dict(_named_variables(tensors, ""))
    for drift in within:
        variables[drift.name].assign(variables[drift.name].variables[drift.majority[0]])
    if across and (framework := framework_of(tensors)):
        return backend(framework, "drift").repair(tensors, across, ranks, timeout)
    return tensors


def compare_checksums(name: str, checksums: Mapping[int, str]) -> list[Drift]:
    """Compares one checksum per replica. The list has one `Drift`, or none if all are equal."""
    largest = max((ranks for _, ranks in group_ranks(checksums.items())), key=len)
    majority = largest if 2 * len(largest) > len(checksums) else []
    others = sorted(checksums.keys() - majority)
    return [Drift(name, tuple(others), tuple(majority))] if others else []


def _find(
    tensors: Any, ranks: Iterable[int] | None, timeout: float
) -> tuple[list[Drift], list[Drift]]:
    """The drift inside replicated variables, and that across the devices of other tensors."""
    variables = dict(_named_variables(tensors, ""))
    framework = framework_of(tensors)
    if not variables and framework is None:
        raise ShardingTypeError(
            f"this {type(tensors).__name__} holds no PyTorch or JAX tensor and no "
            "ReplicatedVariable, so there are no copies to compare"
        )
    within = []
    for name, variable in variables.items():
        if not variable.is_initialized():
            raise ShardingError(f"a copy of {name} has no memory, so nothing to compare")
        checksums = variable._ops.checksums(variable.variables)
        within += compare_checksums(name, dict(enumerate(checksums)))
    return within, backend(framework, "drift").find(tensors, ranks, timeout) if framework else []


def _named_variables(value: Any, name: str) -> Iterator[tuple[str, ReplicatedVariable]]:
    if isinstance(value, ReplicatedVariable):
        yield name or value.name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_variables(inner, f"{name}.{key}" if name else str(key))


def repair_layouts(drift: Drift, rank: int) -> tuple[Layout, Layout]:
    """The source and target of the relayout that copies a shard from the majority to the rest."""
    return replicated_on("copy", drift.majority, rank), replicated_on("copy", drift.replicas, rank)
