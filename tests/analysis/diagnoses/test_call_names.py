"""Findings that turn on the name of one runtime call or span."""

import pytest

from tests.machine import GEMM, repeated
from tests.traces import US


@pytest.mark.parametrize(
    ("call", "fires"), [("hipExtModuleLaunchKernel", True), ("hipLaunchKernel", False)]
)
def test_rocms_module_launch_counts_its_grid_in_threads(findings, call, fires):
    def program(rank):
        with rank.span("aten::mm"):
            rank.call(call)
            start = rank.ready(7)
            rank.run(
                GEMM, start, start + 1000, 7, args={"grid": [6912, 1, 1], "block": [256, 1, 1]}
            )

    found = findings(repeated(program))
    assert ("underfilled_gpu" in found) == fires
    assert not fires or "27 blocks for 108" in found["underfilled_gpu"]["detail"]


def test_unmapping_is_a_free_under_expandable_segments(findings):
    def program(rank):
        rank.op(2000)
        with rank.span("aten::empty"):
            rank.sync("cudaStreamSynchronize")
            for name in ("cuMemUnmap", "cuMemUnmap", "cuMemCreate", "cuMemMap"):
                rank.call(name, 1000)
        rank.op(2000)

    found = findings(repeated(program))["allocator_retries"]
    assert found["fix"].startswith("Expandable segments are on already")
    assert found["recoverable_ns"] == pytest.approx(4000 * US, rel=0.02)


@pytest.mark.parametrize(
    ("name", "what"),
    [("CUDAGraphNode.record", "records CUDA graphs"), ("_compile.compile_inner", "compiles")],
)
def test_recording_a_graph_again_is_not_called_compiling(findings, name, what):
    def program(rank):
        if rank.steps > 1:
            with rank.annotation(f"{name} (dynamo_timed)"):
                rank.idle(20_000)
        rank.op(2000)

    title = findings(repeated(program))["recompilation"]["title"]
    assert title == f"torch.compile {what} again after warm-up"
