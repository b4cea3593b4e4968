"""What people write: meshes, layouts, topologies, model configs, TOML files, and flags' values.

An input is one file, whose name says which of these it is.
"""

import json
from collections.abc import Callable
from pathlib import Path

from fuzz import folders
from fuzz.commands import render_result
from fuzz.refusals import refusable
from steplens.analysis.compare.verdict import GateLimit
from steplens.api.tensors import relayout
from steplens.checkpoint import TensorMap
from steplens.cluster.commands import devices, plan
from steplens.core.numbers import NumberSet
from steplens.core.progress import Progress
from steplens.core.units import parse_bytes, parse_time_range
from steplens.costs.ops import CurveModel
from steplens.devices.hardware import Hardware, catalogue_hardware
from steplens.readers.rules import TraceRules
from steplens.sharding import Layout, Mesh, Topology
from tests.cluster import models

# Meshes of a million devices are sound, but take seconds.
_MAX_DEVICES = 256
_PINS = {"dp": 4, "tp": 2, "pp": 1, "cp": 1, "zero": 1, "micro_batch": 1, "recompute": "none"}


def _text(path: Path) -> str:
    """The file's content, as it would come from the command line."""
    return path.read_bytes().decode(errors="surrogateescape")


def _relayout(path: Path) -> None:
    shape, source, target, mesh, other, dtype, cap = (_text(path).split("\n") + [""] * 6)[:7]
    for layout in (Layout(source, Mesh(mesh)), Layout(target, Mesh(other or mesh))):
        if layout.mesh.size > _MAX_DEVICES:
            return
        assert Layout(str(layout), Mesh(str(layout.mesh))) == layout
    render_result(relayout(Progress(), shape, source, target, mesh, other, dtype, cap or None))


def _tensorflow_layout(path: Path) -> None:
    layout = Layout.from_string(_text(path))
    if layout.mesh.size <= _MAX_DEVICES:
        layout.draw()
        assert Layout.from_string(layout.to_string()) == layout


def _topology(path: Path) -> None:
    topology = Topology.from_bytes(path.read_bytes(), wraps=True)
    assert Topology.from_bytes(topology.to_bytes(), wraps=True) == topology
    topology.mesh("dp=-1"), topology.distance(0, len(topology.devices) - 1)


def _config(path: Path) -> None:
    render_result(plan(Progress(), path, "8xh100", global_batch=8, **_PINS))


def _hardware(path: Path) -> None:
    render_result(devices(Progress(), str(path)))
    if measured := (device := Hardware.of(path).device).measured:
        for efficiency in (CurveModel(device, curve) for curve in measured.curves):
            efficiency.time_ns(10**6, 10**4, [8] * efficiency.axes)
    config = path.with_name("config.json")
    config.write_text(json.dumps(models.SMALL))
    render_result(plan(Progress(), config, f"8x{path}", global_batch=8, **_PINS))


def _numbers(path: Path) -> None:
    numbers = NumberSet.of(_text(path))
    assert NumberSet.of(str(numbers)) == numbers


def _tensor_map(path: Path) -> None:
    shapes = {"l.0.q": (8, 4), "l.0.k": (4, 4), "e.0": (2, 3), "e.1": (2, 3), "step": None}
    tensor_map = TensorMap.read(path)
    tensor_map.inverse().plan(tensor_map.plan(shapes).shapes)


_TENSOR_MAP = """version = 1
keep = ["*"]
sizes = {g = 2, k = 2, pad = 1}
rules = [
  {from = ["l.{n}.q", "l.{n}.k"], to = "qk.{n}", axes = "(g q) ..., (g k) ... -> (g (q + k)) ..."},
  {from = "e.{e}", to = "experts", axes = "a b -> e b (a + pad)"},
]
"""
_MESH = Mesh("x=2,y=2").to_string()
_SHEET = 'name = "New"\nbf16_tflops = 2000\nbandwidth_gb_s = 8000.5\nlink_gb_s = 900\n'
_MEASURED = """[measured]
software = "torch"
threads = 2
op_ns = 900
curves = [{kernel = "mm", precision = "bf16", samples = [[5e3, 2, 12, 1], [9e4, 128, 96, 4]]}]
"""
_NODES = 'nodes = 2\nper_node = 4\nlink = "mesh"\nlink_gb_s = 450\nnetwork_gb_s = 25\n'
_PARSERS: dict[str, tuple[Callable[[Path], object], list[str | bytes]]] = {
    "relayout": (
        _relayout,
        [
            "64x30\ndp,*;partial=tp;reduce=avg\n*,dp+tp;uneven=chunk\ndp=2,tp=4\n\nbfloat16\n1KiB",
            "8x8\ntp,*\nmatch,*\ntp=4@8-11\ntp=-1@3,0-1\nfloat32\n",
        ],
    ),
    "tensorflow": (_tensorflow_layout, [f"sharding_specs:x,unsharded, mesh:{_MESH}"]),
    "topology": (_topology, [Topology.torus((2, 2), cores=2).to_bytes()]),
    "model.json": (_config, [*map(json.dumps, (models.SMALL, models.MIXTRAL, models.DEEPSEEK_V3))]),
    "hardware.toml": (
        _hardware,
        [
            f'device = "h200"\n{_NODES}',
            f"{_NODES}price_per_hour = 3.2\n[device]\n{_SHEET}",
            _SHEET + _MEASURED,
        ],
    ),
    "rules.toml": (
        TraceRules.load,
        ['[[kernel]]\npattern = "(a|b){2}::[x-z]+"\nkind = "compute"\n'],
    ),
    "map.toml": (_tensor_map, [_TENSOR_MAP]),
    "cluster": (lambda path: str(catalogue_hardware(_text(path))), ["64xh100"]),
    "numbers": (_numbers, ["0,4-7,10-"]),
    "size": (lambda path: parse_bytes(_text(path)), ["1.5GiB"]),
    "times": (lambda path: parse_time_range(_text(path)), ["1.5ms-20ms"]),
    "gate": (
        lambda path: GateLimit.parse("time", _text(path)).judge(9, 1, 2, True),
        ["2.5%", "3ms"],
    ),
}


def seeds(scratch: Path) -> list[bytes]:
    return [
        folders.pack({name: text.encode() if isinstance(text, str) else text})
        for name, (_, texts) in _PARSERS.items()
        for text in texts
    ]


def run(data: bytes, scratch: Path) -> bool:
    with refusable():
        for name in folders.unpack(data):
            _PARSERS[name][0](folders.write(data, scratch) / name)
        return True
    return False
