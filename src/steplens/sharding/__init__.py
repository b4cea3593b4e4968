"""Meshes and layouts, and moving any tensor to any layout with the fewest bytes."""

from steplens.sharding._collectives import Collective
from steplens.sharding._drift import Drift, find_drift, repair_drift
from steplens.sharding._errors import (
    DisagreementError,
    PeerTimeoutError,
    ShardingError,
    ShardingTypeError,
)
from steplens.sharding._layout import Layout
from steplens.sharding._mesh import Mesh
from steplens.sharding._plan import Plan, plan_relayout
from steplens.sharding._system import (
    copy_to_mesh,
    copy_to_mesh_grad,
    create_mesh,
    get_topology,
    initialize_system,
    layout_of,
    pack,
    relayout,
    relayout_grad,
    set_topology,
    shutdown_system,
    unpack,
)
from steplens.sharding._topology import Topology
from steplens.sharding._transfers import Transfer, Transfers
from steplens.sharding._variable import ReplicatedVariable, replica_scope

__all__ = [
    "Collective",
    "DisagreementError",
    "Drift",
    "Layout",
    "Mesh",
    "PeerTimeoutError",
    "Plan",
    "ReplicatedVariable",
    "ShardingError",
    "ShardingTypeError",
    "Topology",
    "Transfer",
    "Transfers",
    "copy_to_mesh",
    "copy_to_mesh_grad",
    "create_mesh",
    "find_drift",
    "get_topology",
    "initialize_system",
    "layout_of",
    "pack",
    "plan_relayout",
    "relayout",
    "relayout_grad",
    "repair_drift",
    "replica_scope",
    "set_topology",
    "shutdown_system",
    "unpack",
]
