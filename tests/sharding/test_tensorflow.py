"""The behaviour recorded from TensorFlow. Where we differ on purpose, the test says how."""

import json
import pickle

import numpy as np
import pytest

from steplens import SteplensError
from steplens.sharding import (
    Layout,
    Mesh,
    ReplicatedVariable,
    ShardingError,
    copy_to_mesh,
    layout_of,
    pack,
    relayout,
    unpack,
)
from tests.conftest import SHARED
from tests.sharding.oracle import numbered
from tests.sharding.processes import on_jax_devices, on_ranks

WHOLE = "unsharded"
pytestmark = pytest.mark.usefixtures("shared")


def recorded(name):
    return json.loads((SHARED / "tensorflow" / f"{name}.json").read_text())


def meshes():
    found = recorded("layouts")["meshes"].items()
    return {name: Mesh.from_string(mesh["string"]) for name, mesh in found if "string" in mesh}


def components(layout, shape):
    return [
        {"device": f"CPU:{device}", "slice": [[part.start, part.stop] for part in own]}
        for device, own in zip(layout.mesh.devices, layout.slices(shape), strict=True)
    ]


def test_meshes():
    for name, case in recorded("layouts")["meshes"].items():
        devices = case.get("devices") or case["global_device_ids"]
        mesh = Mesh(case["dims"], devices, name)
        assert list(mesh.devices) == devices
        if "error" in case:
            assert name == "permid", "ids in any order are fine here"
            continue
        read = Mesh.from_string(case["string"])
        assert (read, read.name, read.size) == (mesh, name, case["size"])
        assert read.to_string() == case["string"]
        if case["constructor"] == "create_mesh":
            assert mesh.to_string() == case["string"]
            assert list(map(mesh.coordinates, devices)) == case["local_device_locations"]


def test_slices():
    known = meshes()
    for case in recorded("layouts")["slices"]:
        layout = Layout(case["specs"], known[case["mesh"]])
        assert components(layout, case["shape"]) == case["components"]
        assert set(layout.local_shapes(case["shape"])) == {tuple(case["local_shape"])}
        assert layout.to_string() == case["layout_string"]
        assert Layout.from_string(case["layout_string"]) == layout


def check_relayouts(forward_and_gradient, own_devices):
    known = meshes()
    for case in recorded("layouts")["relayout"]:
        whole, result = numbered(case["shape"], "float32"), case["result"]
        source = Layout(case["from"][1], known[case["from"][0]])
        operation = {"relayout": relayout, "copy_to_mesh": copy_to_mesh}[case["op"]]

        def move(tensor, operation=operation, to=case["to"]):
            return operation(tensor, Layout(to[1], known[to[0]]))

        if result.get("error") in ("ValueError", "process killed"):
            with pytest.raises(ShardingError, match="twice"):
                move(relayout(whole, source))
            continue
        moved, gradient = forward_and_gradient(move, relayout(whole, source))
        target = layout_of(moved)
        if case["from"][0] == case["to"][0]:
            assert target == Layout(result["specs"], known[result["mesh"]])
        else:
            # Between meshes TensorFlow fails, or leaves a sharded tensor as it was cut.
            assert target == Layout(case["to"][1], known[case["to"][0]])
        if "error" not in result and (
            case["from"][0] == case["to"][0] or source._replica_axes == ["x", "y"]
        ):
            assert components(target, whole.shape) == result["components"]
        assert layout_of(gradient) == source
        if "gradient" in case:
            assert source == Layout(case["gradient"]["specs"], known[case["gradient"]["mesh"]])
        for tensor, layout in ((moved, target), (gradient, source)):
            slices = zip(layout.mesh.devices, layout.slices(whole.shape), strict=True)
            expected = [whole[own].tolist() for device, own in slices if device in own_devices]
            assert [piece.tolist() for piece in unpack(tensor)] == expected


@on_ranks(8)
def test_relayouts_in_pytorch(rank):
    def forward_and_gradient(move, tensor):
        moved = move(tensor.requires_grad_())
        moved.backward(moved.detach())
        return moved, tensor.grad

    for name in ("lo4", "hi4"):
        meshes()[name].to_device_mesh()
    check_relayouts(forward_and_gradient, [rank])


@on_jax_devices
def test_relayouts_in_jax():
    import jax

    def forward_and_gradient(move, array):
        moved, backward = jax.vjp(move, array)
        return moved, backward(moved)[0]

    check_relayouts(forward_and_gradient, range(8))


@on_jax_devices
def test_the_other_calls():
    import jax.numpy as jnp

    known = meshes()
    grid, line = known["x2y4"], known["x8"]
    text = grid.to_string()

    def put(specs, shape, mesh=grid):
        return relayout(numbered(shape, "float32"), Layout(specs, mesh))

    # In the recording's order: our call, and our outcome where it differs.
    calls = [
        lambda: Layout(["x", "x"], grid),
        lambda: Layout(["q"], grid),
        lambda: Layout(["match", "match"], grid),
        lambda: Layout(["any"], grid),
        (lambda: Layout([None], grid), "sharding_specs:unsharded, mesh:<MS>"),
        lambda: Layout.replicated(grid, 2),
        lambda: Layout.sharded(grid, "x", 3),
        lambda: Layout.sharded(grid, "x", 3, dim=1),
        lambda: Layout.sharded(grid, "y", 2, dim=-1),
        lambda: Layout(["x", "y"], grid).delete([0]),
        lambda: Layout(["x", WHOLE], grid).num_shards(0),
        (lambda: Layout.from_string(f"parted:x,y, mesh:{text}"), "error"),
        (lambda: Layout.from_string("maximal:true, mesh:/device:CPU:0"), "error"),
        lambda: Mesh("x=3", [0, 1]),
        (lambda: Mesh("x=2,x=2"), "error"),
        lambda: Mesh("x=-1", [0, 1]),
        (lambda: Mesh("x=2", [0, 0]), "error"),
        (lambda: Mesh.from_string("|x=2|use_xla_spmd").size, 2),
        lambda: grid.axis_size("q"),
        lambda: Mesh.from_string("m|x=2,y=2"),
        (
            lambda: Layout.from_string(f"sharding_specs:x,y mesh:{text}"),
            "sharding_specs:x,y, mesh:<MS>",
        ),
        lambda: Layout.from_string(f"sharding_specs:q, mesh:{text}"),
        lambda: Layout.from_string(f"sharding_specs:x,x, mesh:{text}"),
        lambda: Layout.from_string("garbage"),
        lambda: Mesh.from_string("m|x=2|0,1,2|0,1,2|a,b,c"),
        lambda: relayout(jnp.array([1.0, 2.0]), Layout([WHOLE], grid)),
        lambda: copy_to_mesh(jnp.ones((4, 4)), Layout("x,y", grid)),
        lambda: layout_of(np.float32(1)),
        (lambda: put("x,y", [4, 4]).tolist(), numbered([4, 4]).tolist()),
        lambda: put([WHOLE], [3]).tolist(),
        lambda: pack([jnp.zeros(1)] * 3, Layout("x", grid), [2]),
        lambda: pack([jnp.zeros(1)] * 7 + [jnp.zeros(2)], Layout("x", line), [8]),
        lambda: [
            p.tolist()
            for p in unpack(pack([jnp.ones(1) * i for i in range(8)], Layout("*", line), [1]))
        ],
        lambda: relayout(put("*,*", [4, 4]), put("y,x", [4, 4])),
        lambda: relayout(jnp.array([1.0, 2.0]), Layout("x", grid).to_string()),
        lambda: put("y", [6]),
        lambda: put("x", [4], line),
        lambda: put("x,*", [0, 3]),
        lambda: put("x", [4, 4]),
        lambda: put("x,y", [4]),
        lambda: put("*", [2], known["lo4"]) + put("*", [2], known["hi4"]),
        lambda: Mesh.from_string("garbage"),
    ]
    for case, call in zip(recorded("layouts")["misc_and_errors"], calls, strict=True):
        theirs = case["result"]
        theirs = "error" if isinstance(theirs, dict) and "error" in theirs else theirs
        call, expected = call if isinstance(call, tuple) else (call, theirs)
        assert outcome(call, text) == expected, case["op"]


def outcome(call, mesh_text):
    """In the recording's words."""
    try:
        result = call()
    except (ValueError, TypeError) as error:
        assert isinstance(error, SteplensError) or "incompatible devices" in str(error)
        return "error"
    if isinstance(result, Layout | Mesh):
        return result.to_string().replace(mesh_text, "<MS>")
    if hasattr(result, "sharding"):
        return {
            "specs": [axes[0] if axes else WHOLE for axes in layout_of(result).spec],
            "shape": list(result.shape),
            "component_shapes": [list(piece.shape) for piece in unpack(result)],
        }
    return result


@pytest.mark.parametrize("name", ["numpy", "torch", "jax.numpy"])
def test_the_replicated_variable(name):
    library = pytest.importorskip(name)

    def made(*values, dtype="float32"):
        return [library.asarray(np.array(value, dtype)) for value in values]

    r = ReplicatedVariable(made([1, 2], [10, 20]), name="w:0")
    checkpoint = pickle.dumps(r.state_dict())
    calls = [
        lambda: ReplicatedVariable([]),
        lambda: ReplicatedVariable([1.0]),
        lambda: ReplicatedVariable(iter(made(1))),
        lambda: ReplicatedVariable(made(1) + made(1, dtype="int32")),
        lambda: ReplicatedVariable(made([1], [1, 2])),
        lambda: r.name,
        lambda: list(r.shape),
        lambda: r.read_value().tolist(),
        lambda: np.asarray(r).tolist(),
        (lambda: (r + 1).tolist(), [2, 3]),
        (lambda: r.numpy().tolist(), [1, 2]),
        (lambda: hasattr(r, "value"), False),
        lambda: r.assign_add([1.0, 1.0]),
        lambda: r.assign_sub([2.0, 2.0]),
        lambda: r.assign([1.0, 2.0, 3.0]),
        lambda: r.assign(made([1, 2], dtype="int32")[0]),
        lambda: r.assign([5, 6]),
        (lambda: hasattr(r, "scatter_add"), False),
        (lambda: r.handle.tolist(), [5, 6]),
        lambda: r.read_value().tolist(),
        lambda: [str(r.synchronization), str(r.aggregation)],
        lambda: r.is_initialized(),
        lambda: r.load_state_dict(pickle.loads(checkpoint)) is None,
    ]
    for step, call in zip(recorded("replicated_variable")["steps"], calls, strict=True):
        call, expected = call if isinstance(call, tuple) else (call, step["result"])
        if isinstance(expected, dict):
            with pytest.raises(
                {"TypeError": TypeError, "ValueError": ValueError}[expected["error"]]
            ):
                call()
        else:
            assert call() == expected, step["op"]
        assert [copy.tolist() for copy in r] == step["replicas_after"], step["op"]
