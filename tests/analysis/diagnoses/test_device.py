"""Kernels and memory on a simulated GPU, and captures that cannot be trusted."""

import random

import pytest

from tests.machine import ELEMENTWISE, GEMM, repeated, shapes, write_job
from tests.traces import US

GB = 10**9
SQUARE = ([4096, 4096], [4096, 4096])


def steady(rank, time=2000):
    rank.op(time, args=shapes(*SQUARE))


@pytest.mark.parametrize(
    ("kernel", "args", "fires"),
    [
        ("ampere_sgemm_128x64_nn", shapes(*SQUARE, dtype="float"), True),
        ("ampere_sgemm_128x64_nn", None, True),
        ("cutlass_80_simt_sgemm_256x128_8x4_nn_align1", shapes(*SQUARE, dtype="float"), True),
        (
            "cutlass_80_tensorop_s1688gemm_128x128_32x3_nn_align4",
            shapes(*SQUARE, dtype="float"),
            False,
        ),
        ("sm80_xmma_gemm_f64f64_f64f64_f64_nn_n_ffma", shapes(*SQUARE, dtype="double"), False),
        (GEMM, shapes(*SQUARE), False),
        ("Cijk_Alik_Bljk_SB_Bias_AS_SAV_UserArgs_MT64x16x32_MI16x16x1_SN", None, True),
        ("Cijk_Ailk_Bljk_S_B_Bias_MT64x64x32_MI16x16x1_SN", shapes(*SQUARE, dtype="float"), True),
        ("igemm_fwd_gtcx3_nhwc_fp32_bx0_ex1_bt64x64x16_wt16x16x4", None, True),
        ("Cijk_Alik_Bljk_S_MX_B_MT128x160x64_MI16x16x1_SN", shapes(*SQUARE, dtype="float"), False),
        ("Cijk_Alik_Bljk_B_BS_BH_Bias_HA_S_SAV_UserArgs_MT16x16x128_MI16x16x1_SN", None, False),
    ],
)
def test_fp32_matmuls_but_not_tf32_or_doubles(findings, kernel, args, fires):
    found = findings(repeated(lambda rank: rank.op(8000, kernel=kernel, args=args)))
    assert list(found) == ["fp32_matmuls"] * fires
    assert not fires or found["fp32_matmuls"]["recoverable_ns"] == 6000 * US


def test_an_unaligned_gemm_is_held_against_the_aligned_ones(findings):
    def program(rank, rows, width):
        steady(rank, 600)
        rank.op(20_000, args=shapes([rows, 4096], [4096, width]))

    found = findings(repeated(lambda rank: program(rank, 4096, 50257)))["unaligned_gemm"]
    assert "50,257" in found["detail"]
    assert found["recoverable_ns"] == pytest.approx((20_000 - 600 * 50257 / 4096) * US, rel=0.001)
    assert findings(repeated(lambda rank: program(rank, 4096, 50304))) == {}
    assert findings(repeated(lambda rank: program(rank, 4097, 50304))) == {}
    assert findings(repeated(lambda rank: program(rank, 8, 1001))) == {}
    narrow = "cutlass_75_tensorop_f16_s1688gemm_f16_128x128_tn_align1"
    assert list(findings(repeated(lambda rank: rank.op(900, kernel=narrow)))) == ["unaligned_gemm"]


@pytest.mark.parametrize(
    ("kernel", "blocks", "fires"),
    [
        (GEMM, 27, True),
        (GEMM, 112, True),
        (GEMM, 108, False),
        (GEMM, 1081, False),
        ("gemm_persistent_kernel", 27, False),
        ("ncclDevKernel_AllReduce", 8, False),
    ],
)
def test_underfilled_gpu(findings, kernel, blocks, fires):
    found = findings(repeated(lambda rank: rank.op(1000, kernel=kernel, grid=blocks)))
    assert ("underfilled_gpu" in found) == fires


def attention(rank, length):
    scores = shapes([8, 16, length, length])
    rank.op(500, "aten::bmm", args=shapes([128, length, 64], [128, 64, length]))
    rank.op(400, "aten::masked_fill", ELEMENTWISE, scores)
    rank.op(600, "aten::_softmax", "cunn_SoftMaxForward", scores)
    rank.op(500, "aten::bmm", args=shapes([128, length, length], [128, length, 64]))


def test_unfused_attention_but_not_of_short_sequences(findings):
    found = findings(repeated(lambda rank: attention(rank, 2048)))["unfused_attention"]
    assert found["recoverable_ns"] == 1000 * US and "2,048×2,048" in found["detail"]
    assert "unfused_attention" not in findings(repeated(lambda rank: attention(rank, 32)))


@pytest.mark.parametrize(
    ("kernels", "gain"),
    [
        ([ELEMENTWISE] * 5, 4 * 301),
        (["void cudnn::nchwToNhwcKernel<__half>()"], 301),
        ([ELEMENTWISE], None),
        ([f"triton_poi_fused_add_mul_{n}" for n in range(5)], None),
    ],
)
def test_churn_but_not_what_is_fused(findings, kernels, gain):
    def program(rank):
        steady(rank, 3000)
        for kernel in kernels:
            rank.op(300, "aten::mul", kernel)

    found = findings(repeated(program)).get("elementwise_and_layout_churn")
    assert (found and found["recoverable_ns"]) == (gain and gain * US)


def test_a_dominant_op_is_one_that_is_no_matmul(findings):
    found = findings(repeated(lambda rank: (steady(rank), rank.op(6000, "aten::sort", "radix"))))
    assert found["dominant_op"]["title"] == "aten::sort takes 75% of the step"
    assert findings(repeated(steady)) == {}


@pytest.mark.parametrize(("peak", "fires"), [(20 * GB, True), (75 * GB, False)])
def test_recomputation_is_excess_only_with_memory_to_spare(findings, peak, fires):
    def program(rank):
        rank.op(1000, "aten::linear")
        rank.memory(1, GB, peak, peak)
        with rank.backward():
            rank.op(1000, "aten::linear")
            rank.op(2000)
            rank.memory(1, -GB, peak - GB, peak)

    found = findings(repeated(program))
    assert list(found) == ["excess_recomputation"] * fires
    assert not fires or found["excess_recomputation"]["recoverable_ns"] == 1001 * US


def allocating(calls, inside_op=True):
    def program(rank):
        steady(rank)
        with rank.span("aten::empty") if inside_op else rank.annotation("clean up"):
            for name in calls:
                rank.sync(name) if name == "cudaFree" else rank.call(name, 0)
                rank.events[-1]["dur"] += 800
                rank.idle(800)
        steady(rank)

    return repeated(program)


def test_allocator_retries_but_not_growth_or_emptying_the_cache(findings):
    found = findings(allocating(["cudaFree"] * 4 + ["cudaMalloc"]))
    assert list(found) == ["allocator_retries"]
    assert found["allocator_retries"]["recoverable_ns"] == pytest.approx(4000 * US, rel=0.02)
    assert "allocator_retries" not in findings(allocating(["cudaMalloc"] * 4))
    assert "allocator_retries" not in findings(allocating(["cudaFree"] * 4, inside_op=False))
    bare = allocating(["cudaFree"] * 4 + ["cudaMalloc"], inside_op=False)
    assert "allocator_retries" in findings(bare)
    setting_up = ["cudaFree", "cudaStreamCreateWithFlags", "cudaMalloc"]
    assert "allocator_retries" not in findings(allocating(setting_up))


@pytest.mark.parametrize(("allocated", "fires"), [(30 * GB, True), (59 * GB, False)])
def test_fragmentation_but_not_memory_that_is_truly_full(findings, allocated, fires):
    def program(rank):
        steady(rank)
        reserved = (62 if rank.steps >= 3 else 60) * GB
        with rank.span("aten::empty"):
            rank.memory(1, 2 * GB, allocated + 2 * GB, reserved)
        rank.memory(1, -2 * GB, allocated, reserved)
        rank.sync("cudaEventSynchronize")

    found = findings(repeated(program))
    assert list(found) == ["fragmentation"] * fires
    assert not fires or found["fragmentation"]["evidence"][0]["name"] == "aten::empty"


def host_bound(rank):
    rank.load(2000)
    for _ in range(50):
        rank.op(5, host=50)


def kernels_of(rank):
    return [event for event in rank.events if event["cat"] == "kernel"]


def test_lost_kernels_withhold_the_verdicts_on_idle_time(findings):
    rank = repeated(host_bound, steps=1)
    assert list(findings(rank)) == ["host_bound_launches", "loader_stall"]
    for event in kernels_of(rank)[:3]:
        rank.events.remove(event)
    found = findings(rank)
    assert list(found) == ["unreliable_capture"]
    assert "3 launches have no kernel" in found["unreliable_capture"]["detail"]


def test_the_complete_steps_of_a_lossy_capture_are_still_judged(findings):
    rank = repeated(host_bound)
    for event in kernels_of(rank)[:3]:
        rank.events.remove(event)
    assert list(findings(rank)) == ["host_bound_launches", "loader_stall"]


def test_kernels_before_their_launch_mean_a_wrong_clock(findings):
    rank = repeated(host_bound)
    for event in kernels_of(rank):
        event["ts"] -= 300
    assert list(findings(rank)) == ["unreliable_capture"]


def test_a_thinned_trace_has_pauses_that_never_were(findings):
    rank, chance = repeated(host_bound, steps=40), random.Random(0)
    for number, event in enumerate(e for e in rank.events if e["cat"] == "cpu_op"):
        event["args"] = {"External id": number}
    assert "unreliable_capture" not in findings(rank)
    rank.events = [e for e in rank.events if e["cat"] != "cpu_op" or chance.random() < 0.3]
    assert list(findings(rank)) == ["unreliable_capture"]


def test_waiting_behind_unrecorded_work_is_not_a_sync(findings):
    def program(rank):
        rank.free_at[7] = 500_000
        rank.copy("HtoD (Pageable -> Device)", 64, 2)
        steady(rank, 100_000)

    assert list(findings(repeated(program, steps=1))) == ["unreliable_capture"]


def test_notes_name_the_option_that_fills_each_gap(tmp_path, cli):
    answer = cli("diagnose", write_job(tmp_path / "job", [repeated(host_bound)]), "--json").json
    told = " ".join(note["message"] for note in answer["notes"])
    assert all(
        f"{option}=True" in told for option in ("record_shapes", "with_stack", "profile_memory")
    )


def test_evidence_is_rows_of_the_events_table(open_ranks):
    run = open_ranks(repeated(host_bound))
    events = run.table("events")
    for evidence in run.diagnose(steps="6-7").findings["evidence"].explode():
        row = events.row(evidence["event"], named=True)
        assert all(row[key] == evidence[key] for key in ("name", "kind", "step", "start_ns"))


def test_the_summary_has_the_top_three(tmp_path, cli):
    def program(rank):
        host_bound(rank)
        rank.op(9000, kernel="ampere_sgemm_128x64_nn", grid=30)
        rank.item()

    folder = write_job(tmp_path / "job", [repeated(program)])
    every = cli("diagnose", folder, "--json").json["findings"]
    assert len(every) > 3 and cli(folder, "--json").json["findings"] == every[:3]
    assert [f["recoverable_ns"] for f in every] == sorted(
        (f["recoverable_ns"] for f in every), reverse=True
    )
    assert all(finding["title"][:40] in cli(folder).out for finding in every[:3])
