"""Programs depend on everything listed here. Add to it freely; never change or remove."""

import dataclasses
import inspect
import re
import subprocess
import sys

import pytest

from steplens import sharding
from tests.sharding.test_docs import PAGE

FUNCTIONS = {
    "plan_relayout": "shape dtype source target * max_temp_bytes=None topology=None",
    "relayout": "tensors layout * source=None out=None dtype=None max_temp_bytes=None "
    "timeout=600.0 check=True",
    "copy_to_mesh": "tensors layout **options",
    "relayout_grad": "gradient forward_input **options",
    "copy_to_mesh_grad": "gradient forward_input reference_layout=None **options",
    "layout_of": "tensor",
    "pack": "pieces layout shape",
    "unpack": "tensor",
    "replica_scope": "index",
    "find_drift": "tensors * ranks=None timeout=600.0",
    "repair_drift": "tensors * ranks=None timeout=600.0",
    "initialize_system": "framework * device_type=None address=None rank=None world_size=None "
    "timeout=600.0",
    "set_topology": "topology",
    "get_topology": "",
    "create_mesh": "axes busiest=() name=''",
    "shutdown_system": "",
    "Mesh": "axes devices=None name=''",
    "Layout": "spec mesh * partial=() reduce='sum' uneven='chunk'",
    "ReplicatedVariable": "variables name='ReplicatedVariable' * constraint=None",
}
MEMBERS = {
    "Mesh": "axis_names shape devices name size axis_size(axis) coordinates(device) groups(*axes) "
    "from_string(text) to_string(device_type) from_device_mesh(device_mesh) "
    "to_device_mesh(device_type) from_jax(jax_mesh) to_jax()",
    "Layout": "spec mesh partial reduce uneven rank replicated(mesh,rank) "
    "sharded(mesh,axis,rank,dim) num_shards(dim) delete(dims) slices(shape) local_shapes(shape) "
    "draw(shape) from_string(text) to_string(device_type) to_placements() to_named_sharding() "
    "from_placements(placements,device_mesh,rank) from_named_sharding(sharding,rank)",
    "Plan": "shape dtype element_bytes source target max_temp_bytes topology bytes_received "
    "bytes_sent devices transfers kept rounds temp_bytes collective",
    "Transfer": "sender receiver slices bytes action round",
    "Transfers": "sender receiver start stop bytes action round where(rows)",
    "Collective": "kind axes gathered_dim scattered_dim",
    "Topology": "devices island_of shape coordinates wraps islands(count,size) "
    "from_hosts(hosts,devices) torus(shape,cores,wraps) from_bytes(serialized,wraps) to_bytes() "
    "distance(first,second) mesh(axes,busiest,name)",
    "ReplicatedVariable": "variables dtype shape device trainable handle synchronization "
    "aggregation is_initialized() read_value() numpy() assign(value) assign_add(value) "
    "assign_sub(value) state_dict() load_state_dict(state)",
    "Drift": "name replicas majority",
}
ERRORS = ["ShardingError", "ShardingTypeError", "DisagreementError", "PeerTimeoutError"]
FLAGS = (
    "--help --mesh --to-mesh --dtype --max-temp --per-node --network-gb-s --link-gb-s "
    "--latency-us --by --top --json --csv"
)
TOTALS = "bytes_moved network_bytes temp_bytes transfers rounds collective estimated_ns"
ROWS = {
    "device": "device held_bytes needed_bytes bytes_received bytes_sent",
    "transfer": "round sender receiver bytes action slices",
}


def parameters(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in bare if p.name != "self"]))[1:-1].split(", ")


def test_names():
    assert sorted(sharding.__all__) == sorted({*FUNCTIONS, *MEMBERS, *ERRORS})
    names = {name for name, value in vars(sharding).items() if not inspect.ismodule(value)}
    assert {name for name in names if name[0] != "_"} == set(sharding.__all__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures(name):
    assert " ".join(parameters(getattr(sharding, name))) == FUNCTIONS[name]


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    kind = getattr(sharding, name)
    found = {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member in dir(kind):
        if inspect.isfunction(value := getattr(kind, member, None)) or inspect.ismethod(value):
            member += f"({','.join(p.partition('=')[0] for p in parameters(value))})"
        found.add(member)
    assert {member for member in found if member[0] != "_"} == set(MEMBERS[name].split())


def test_the_command(cli, capsys):
    for by, fields in ROWS.items():
        answer = cli("relayout", "8", "x", "*", "--mesh", "x=2", "--by", by, "--json").json
        assert list(answer) == ["version", "rows", *TOTALS.split(), "notes"]
        assert list(answer["rows"][0]) == fields.split()
        assert list(answer["collective"]) == MEMBERS["Collective"].split()
    with pytest.raises(SystemExit):
        cli("relayout", "--help")
    assert set(re.findall(r"\n  (?:-h, )?(--[\w-]+)", capsys.readouterr().out)) == set(
        FLAGS.split()
    )


def test_everything_is_documented():
    members = re.sub(r"\(.*?\)", "", " ".join(MEMBERS.values()))
    words = [*sharding.__all__, *f"{members} {TOTALS} {' '.join(ROWS.values())}".split()]
    assert [word for word in words if not re.search(rf"\b{word}\b", PAGE)] == []
    assert {flag for flag in FLAGS.split() if flag not in PAGE} == {"--help", "--top", "--csv"}


def test_planning_imports_no_framework():
    code = (
        "import sys; from steplens.sharding import *; mesh = Mesh('x=2');"
        "plan_relayout([4], 'bf16', Layout('x', mesh), Layout('*', mesh)).transfers;"
        "print(sorted({'torch', 'jax', 'polars', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("framework", "call"),
    [
        ("jax", "mesh.to_jax()"),
        ("jax", "Mesh.from_jax(None)"),
        ("jax", "layout.to_named_sharding()"),
        ("jax", "Layout.from_named_sharding(None)"),
        ("torch", "mesh.to_device_mesh()"),
        ("torch", "Mesh.from_device_mesh(None)"),
        ("torch", "layout.to_placements()"),
        ("torch", "Layout.from_placements([], mesh, 1)"),
    ],
)
def test_a_conversion_without_its_framework_says_what_to_install(framework, call):
    code = (
        f"import sys; sys.modules[{framework!r}] = None\n"
        "from steplens.sharding import Layout, Mesh, ShardingError\n"
        "mesh = Mesh('x=2'); layout = Layout('x', mesh)\n"
        f"try: {call}\n"
        "except ShardingError as error: print(error)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == f"{framework} is not installed; pip install {framework}\n"
