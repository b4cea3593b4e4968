"""Turns rows of measurements into groups that the cost model predicts a column at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cache, lru_cache, partial

import numpy as np

from benchmarks import predict_rows as published
from benchmarks.predict_rows import Devices, Row, whole
from scripts.fit_solver import RowGroup
from steplens.cluster._planner import step as planner
from steplens.cluster._planner.job import TrainingJob
from steplens.cluster._planner.work import step_work
from steplens.costs.collectives import collective_range_name, collective_us, launched_collective_us
from steplens.costs.constants import Constants
from steplens.costs.kernels import PRECISION_BYTES, KernelModel
from steplens.costs.steps import StepCostModel, StepWork, step_time
from steplens.devices.hardware import Hardware

# The best rate that a search over shapes found stands for a large square product.
_BEST_SHAPE = dict.fromkeys("mnk", "8192")


def group_by(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> dict[Hashable, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def column(rows: list[Row], name: str) -> np.ndarray:
    return np.array([float(row.get(name) or 1) for row in rows])


def best_matmuls(devices: Devices) -> list[Row]:
    """Make a row of each device's best matmul rate, which for some is the only measurement."""
    rates = {name: sheet["best_bf16_gemm_tflops"] for name, sheet in devices.sheets.items()}
    row = {"dataset": "ml-engineering", "op": "gemm", "dtype": "bf16", **_BEST_SHAPE}
    return [
        row | {"device": name, "latency_us": str(2 * 8192**3 / float(rate) / 1e6)}
        for name, rate in rates.items()
        if rate
    ]


def op_groups(rows: list[Row], devices: Devices, _: Constants) -> list[RowGroup]:
    def kind(row: Row) -> str:
        if row["op"] in published.MATMULS:
            return "matmul"
        is_attention = row["op"].startswith("attention")
        return "attention" if is_attention else published.KINDS.get(row["op"], "elementwise")

    def group(dataset: str, name: str, precision: str, kind: str, rows: list[Row]) -> RowGroup:
        if kind == "matmul":
            model = partial(KernelModel.matmul_us, alone=True)
            arguments = [precision, *(column(rows, size) for size in ("batch", "m", "n", "k"))]
        elif kind == "attention":
            names = ("batch", "seq_len", "heads", "kv_heads", "head_dim")
            model = partial(KernelModel.attention_us, alone=True)
            arguments = [precision, *(column(rows, n) for n in names)]
        else:
            row_bytes = column(rows, "n") * PRECISION_BYTES[precision]
            tensors = np.array([2 + (row["op"] in published.BINARY) for row in rows])
            size = tensors * column(rows, "batch") * column(rows, "m") * row_bytes
            model = KernelModel.streaming_us
            arguments = [kind, size, row_bytes]
            kind = "streaming"

        def predict(c: Constants) -> np.ndarray:
            kernels = KernelModel(c, devices[name])
            time = model(kernels, *arguments)
            return kernels.launched_us(time) if dataset in published.OPS_FROM_PYTHON else time

        return RowGroup(rows, column(rows, "latency_us"), predict, kind)

    by = group_by(rows, lambda row: (row["dataset"], row["device"], row["dtype"], kind(row)))
    return [group(*key, members) for key, members in by.items()]


def collective_groups(rows: list[Row], devices: Devices, _: Constants) -> list[RowGroup]:
    def group(rows: list[Row]) -> RowGroup:
        first = rows[0]
        size = column(rows, "size_bytes")
        default = published.hardware_of(first, devices)
        kind = first["kind"]
        ranks = whole(first, "ranks")
        nodes = published.nodes_of(first)
        launched = first["dataset"] in published.COLLECTIVES_FROM_PYTHON

        def predict(c: Constants) -> np.ndarray:
            hardware = default
            if nodes > 1:
                # No source states its network. Its rate is fitted so as not to bend the other
                # constants, and then dropped: rows are scored on the device's usual network.
                # It is a node's rate, since some have one port for all their devices.
                factor = c.factor(f"source/{first['dataset']}/{first['device']}")
                share = min(factor * default.per_node / (ranks / nodes), 1)
                hardware = replace(default, network_gb_s=default.network_gb_s * share)
            time = collective_us(c, hardware, kind, size, ranks, nodes)
            return launched_collective_us(c, kind, time) if launched else time

        range_name = collective_range_name(default, nodes, launched)
        return RowGroup(rows, column(rows, "latency_us"), predict, range_name)

    key = ("dataset", "device", "kind", "ranks", "nodes")
    return list(map(group, group_by(rows, lambda row: tuple(map(row.get, key))).values()))


def _by_software(rows: list[Row]) -> list[tuple[str, list[Row]]]:
    by = group_by(rows, lambda row: (published.software_of(row), row["dataset"], row["device"]))
    return [(key[0], members) for key, members in by.items()]


def _below_steps(constants: Constants) -> Iterable[tuple[str, float]]:
    return (
        (key, value)
        for key, value in constants.values.items()
        if not key.startswith(("step.", "bytes.", "software/", "source/"))
    )


@lru_cache(4)
def _work_counter(lower: frozenset[tuple[str, float]]) -> Callable[..., StepWork]:
    """Folds that have the same kernels and collectives count each step's work once."""
    costs = cache(partial(StepCostModel, Constants(dict(lower))))
    return cache(lambda job, hardware: step_work(job, costs(hardware)))


def _setup(row: Row, devices: Devices) -> tuple[TrainingJob, Hardware]:
    return TrainingJob(*published.job_of(row)), published.hardware_of(row, devices)


def step_groups(rows: list[Row], devices: Devices, lower: Constants) -> list[RowGroup]:
    """`lower` holds the constants of kernels and collectives."""
    work_in = _work_counter(frozenset(_below_steps(lower)))

    def group(software: str, rows: list[Row]) -> RowGroup:
        work = planner.stack_columns([work_in(*_setup(row, devices)) for row in rows])
        range_name = planner.step_range_name(*_setup(rows[0], devices))
        measured = column(rows, "step_ms") * 1e3
        return RowGroup(rows, measured, lambda c: sum(step_time(work, c, software)), range_name)

    by_range = group_by(rows, lambda row: planner.step_range_name(*_setup(row, devices)))
    return [group(*pair) for members in by_range.values() for pair in _by_software(members)]


def memory_groups(rows: list[Row], *_: object) -> list[RowGroup]:
    def group(software: str, rows: list[Row]) -> RowGroup:
        jobs = [TrainingJob(*published.job_of(row)) for row in rows]
        ends = [
            planner.stack_columns(
                [planner.stage_footprint(j, *j.fullest_stages()[i]) for j in jobs]
            )
            for i in ((0,) if published.logs_first_stage(jobs[0].training) else (0, -1))
        ]

        def predict(c: Constants) -> np.ndarray:
            return np.max([sum(planner.bytes_by_role(end, c, software)) for end in ends], axis=0)

        return RowGroup(rows, column(rows, "peak_mem_gib") * 2**30, predict, "memory")

    return [group(*pair) for pair in _by_software(rows)]
