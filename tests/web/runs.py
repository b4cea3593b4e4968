"""Small runs that between them reach every page, with figures that can be checked by hand."""

import os

from tests import formats, traces
from tests.analysis.diagnoses.test_experts import exchange
from tests.engines import Server
from tests.machine import GEMM, collective, repeated_on, shapes, write_job

EXPERTS = "fused_moe_kernel"
SMALL = [[8, 64], [64, 64]]
LARGE = [[4096, 64], [64, 64]]
LONG_NAME = "a-run-with-a-name-of-many-parts/llama-70b-tp8-pp4-seq8192-try2"
MANY_NAMES = 150


def mixture():
    """Two layers. In each, rank 2's experts take 2,800 and the three others' 400."""

    def program(ranks):
        for _ in range(2):
            for rank in ranks:
                with rank.annotation("layer"), rank.annotation("attention"):
                    rank.op(100, args=shapes(*SMALL))
                    rank.op(900, args=shapes(*LARGE))
            exchange(ranks, [1000] * 4)
            for rank in ranks:
                with rank.annotation("layer"), rank.annotation("moe"):
                    rank.op(2800 if rank.number == 2 else 400, "experts", EXPERTS)
            exchange(ranks, [400, 400, 2800, 400])
        collective(ranks, 300, group="1", about="mesh_dp")

    return repeated_on(4, program)


def server():
    """A prefill of 300 tokens that takes 5 ms, and then decodes of two tokens."""
    return Server([(0, 100, 8), (0, 200, 8)]).events


def two_devices():
    events = traces.training()
    for device, size in ((0, 4000), (1, 1000)):
        for at, sign in ((23, 1), (60, -1)):
            event = traces.allocation(at + device, device, sign * size, max(sign, 0) * size)
            events.append(event | {"args": event["args"] | {"Device Id": device}})
    return events


def many_names():
    ops = [traces.op(f"op_{'x' * (at + 1)}", 4 * at, 3) for at in range(MANY_NAMES)]
    return [traces.step(1, 0, 4 * MANY_NAMES), *ops]


def write_runs(folder):
    write_job(folder / "moe", mixture())
    traces.write(folder / "server/rank0.json", server())
    traces.write(folder / "devices/rank0.json", two_devices(), rank=0)
    traces.write(folder / "many/rank0.json", many_names())
    traces.write(folder / f"{LONG_NAME}/rank0.json", traces.training())
    unknown = write_job(folder / "unknown", mixture()[:1]) / "rank0.json"
    unknown.write_text(unknown.read_text().replace("A100", "Z9").replace(GEMM, "a_gemm"))
    (folder / "jax").mkdir()
    (folder / "jax/host.xplane.pb").write_bytes(formats.xplane_job())
    for rank, start in enumerate((0, 3_600_000_000)):
        traces.write(
            folder / f"apart/rank{rank}.json", traces.training(start=start), rank=rank, world_size=2
        )
    return age(folder)


def age(folder):
    """Dates the files back, so that none counts as being written."""
    for path in folder.rglob("*"):
        os.utime(path, (1.7e9, 1.7e9))
    return folder
