"""Each test changes one thing in a simulated job, whose true cost is known by hand."""

import random
from functools import partial

import pytest

import steplens
from steplens.analysis.step_profile import attribution
from steplens.taxonomy.stable_names import split_scope, stable_kernel
from tests import traces
from tests.analysis.compare.jobs import FILL, job, model, noisy, with_lengths
from tests.machine import ELEMENTWISE, GEMM, collective, repeated, repeated_on, shapes
from tests.traces import US, kinds_of


def top(found, *fields):
    return found.rows.select("name", "change", *fields).row(0)


def moved(found):
    """The rows of 100 µs or more, in µs."""
    rows = found.rows.select("name", "change", "delta_ns").rows()
    return [(name, change, round(ns / US, -2)) for name, change, ns in rows if abs(ns) >= 100 * US]


def test_extra_fills_are_the_top_line_with_their_op(compare):
    def with_fills(rank):
        model(rank)
        for _ in range(200):
            with rank.span("aten::zeros"):
                rank.op(50, "aten::fill_", FILL)

    found = compare(job(), job(with_fills))
    assert found.verdict == "slower"
    assert top(found, "delta_ns", "new_calls", "caller", "new_kernel") == (
        *("aten::fill_", "new", 10_000 * US, 200, "aten::zeros"),
        "vectorized_elementwise_kernel<FillFunctor>",
    )
    assert "+10.0 ms  forward  aten::fill_" in repr(found) and "new kernel" in repr(found)


def test_a_new_kernel_under_an_old_op(compare):
    def program(rank, fills):
        with rank.span("aten::empty_like"):
            for name in [GEMM, *[FILL] * fills]:
                rank.launch(name, 900)

    found = compare(job(program, fills=0), job(program, fills=2))
    assert top(found, "delta_ns") == ("aten::empty_like", "new", 1800 * US)
    assert "Fill" in found.rows["new_kernel"][0]


def test_a_small_slowdown_with_shuffled_triton_numbers(compare):
    stems = {"triton_poi_fused_add": 0.2, "triton_red_fused_sum": 0.3, "triton_per_fused_ln": 0.5}

    def compiled(seed, extra=0):
        numbers = random.Random(seed).sample(range(99), 3)
        lengths = iter(noisy(seed, noise=0.001))

        def program(rank):
            length = next(lengths)
            for (stem, share), number in zip(stems.items(), numbers, strict=True):
                name = f"{stem}_{number}"
                rank.op(round(length * share) + extra * ("sum" in stem), name, name)

        return job(program, steps=30)

    found = compare(compiled(1), compiled(2, extra=1200), by="kernel")
    assert found.verdict == "slower" and found.delta_ns == pytest.approx(1200 * US, rel=0.1)
    assert moved(found) == [("triton_red_fused_sum", "slower", 1200)]
    assert compare(compiled(1), compiled(1)).verdict == "same"
    assert compare(compiled(1), compiled(3)).verdict == "same"


def test_a_straggler_is_named_and_waiting_is_not_transfer(compare):
    def program(late):
        def step(ranks):
            ranks[2].idle(late)
            collective(ranks, 5000)

        return repeated_on(4, step)

    found = compare(program(0), program(30_000))
    assert found.delta_ns == 30_000 * US
    # Three of four ranks wait, and the fourth is busy.
    assert moved(found) == [
        ("waiting for rank 2 in all_reduce", "waiting", 22_500),
        ("host time outside any op", "waiting", 7500),
    ]
    assert found.comm.select("operation", "old_ns", "new_ns").rows() == [
        ("all_reduce", 5000 * US, 27_500 * US)
    ]
    assert ("straggler", "new") in found.findings.select("kind", "change").rows()


@pytest.mark.parametrize(
    ("changes", "change", "delta"),
    [
        ({"mm": 4000}, "slower", 3000),
        ({"mm": 2000}, "faster", -3000),
        ({"layers": 4}, "more_calls", 3000),
        ({"layers": 2}, "fewer_calls", -3000),
        ({"mm": 4000, "rows": 768}, "other_shapes", 3000),
        ({"mm": 4000, "kernel": "nvjet_tst_128x128"}, "other_kernel", 3000),
    ],
)
def test_kinds_of_change(compare, changes, change, delta):
    found = compare(job(), job(**changes))
    assert top(found, "delta_ns") == ("aten::mm", change, delta * US)
    assert ("other_workload" in kinds_of(found.notes)) == ("layers" in changes or "rows" in changes)
    by_kernel = compare(job(), job(**changes), by="kernel")
    assert by_kernel.rows.select("op", "change", "delta_ns").row(0) == (
        "aten::mm",
        change,
        delta * US,
    )


def test_an_op_with_no_name(compare):
    old, new = (job(lambda rank, us=us: rank.op(us, "")) for us in (1000, 2000))
    assert top(compare(old, new)) == ("(unnamed)", "slower")


def test_a_larger_window_is_other_work(compare):
    def pool(rank, size):
        args = shapes([8, 8], []) | {"Concrete Inputs": ["", f"[{size}, {size}]"]}
        rank.op(100 * size, "aten::max_pool2d", "pool", args)

    found = compare(job(pool, size=3), job(pool, size=9))
    assert top(found, "new_shapes") == ("aten::max_pool2d", "other_shapes", "BFloat16[8,8] (9,9)")


def test_work_on_a_side_stream_is_not_blamed(compare):
    def program(rank, side, mm):
        rank.op(side, "aten::norm", "reduce_kernel", stream=9)
        model(rank, mm)

    found = compare(job(program, side=500, mm=3000), job(program, side=6000, mm=3100))
    assert moved(found) == [("aten::mm", "slower", 300)]
    assert "aten::norm: 500 µs → 6.00 ms of work" in repr(found)


def test_only_the_exposed_part_of_communication_is_blamed(compare):
    def program(transfer):
        def step(ranks):
            collective(ranks, transfer, wait=False)
            for rank in ranks:
                rank.op(10_000)

        return repeated_on(2, step)

    assert moved(compare(program(2000), program(9000))) == []
    found = compare(program(2000), program(14_000))
    assert [(name, us) for name, _, us in moved(found)] == [
        ("all_reduce", pytest.approx(3900, abs=100))
    ]
    assert found.comm.select("old_ns", "new_ns").row(0) == (2000 * US, 14_000 * US)


def test_kernels_under_a_slow_host_are_not_blamed(compare):
    def program(rank, kernel, python):
        for _ in range(10):
            rank.op(kernel, host=500)
            rank.op(5, "aten::mul", ELEMENTWISE, host=500)
        rank.op(5, "aten::cat", "cat", host=python)

    found = compare(job(program, kernel=100, python=0), job(program, kernel=400, python=1000))
    assert found.delta_ns == 1000 * US and "host_paced" in kinds_of(found.notes)
    assert moved(found) == [("aten::cat", "waiting", 1000)]


def test_only_the_loader_time_that_the_gpu_waits_for_counts(compare):
    def loading(length):
        return repeated(lambda rank: (rank.load(length), rank.op(20_000)), 8)

    assert moved(compare(loading(100), loading(15_000), steps="6-")) == []
    found = compare(loading(100), loading(45_000), steps="6-")
    assert moved(found) == [("enumerate(DataLoader)", "waiting", 25_000)]
    assert found.rows["phase"][0] == "input"


def test_the_gap_after_a_new_sync_is_its_doing(compare):
    def program(rank, reads):
        for _ in range(3):
            rank.op(5000)
            with rank.frame("train.py(7): check"):
                reads and rank.item()
            rank.op(100, "aten::mul", ELEMENTWISE, host=900)

    found = compare(job(program, reads=False), job(program, reads=True))
    assert top(found, "part", "new_calls", "source") == (
        *("aten::item", "waiting", "sync", 3, "train.py(7): check"),
    )
    assert found.rows["delta_ns"][0] == pytest.approx(2700 * US, rel=0.03)


def test_python_time_names_its_function(compare):
    def program(rank, pause):
        with rank.frame("train.py(3): log"):
            rank.idle(pause)
        model(rank)

    found = compare(job(program, pause=10), job(program, pause=4010))
    assert top(found, "delta_ns", "source") == (
        *("host time outside any op", "waiting", 4000 * US, "train.py(3): log"),
    )


def test_attention_with_another_backend_is_one_row_each_way(compare):
    def program(rank, inner):
        model(rank)
        sequence = {"Sequence number": rank.steps}
        with rank.span("aten::scaled_dot_product_attention", args=sequence):
            for name, kernel, length in inner:
                rank.op(length, name, kernel)
        with rank.backward(f"{inner[0][1]}Backward0"), rank.span("XBackward0", args=sequence):
            for name, kernel, length in inner:
                rank.op(2 * length, f"{name}_backward", kernel)

    flash = [("aten::_flash_attention_forward", "flash_fwd", 1000)]
    math = [("aten::bmm", GEMM, 2000), ("aten::_softmax", "SoftMax", 1500), ("aten::mul", "m", 500)]
    found = compare(job(program, inner=flash), job(program, inner=math))
    name = "aten::scaled_dot_product_attention"
    assert moved(found) == [(name, "other_kernel", 6000), (name, "other_kernel", 3000)]
    assert found.rows["phase"][:2].to_list() == ["backward", "forward"]


def test_attention_that_a_model_spells_out_meets_the_fused_op(compare):
    scores = shapes([4, 8, 128, 128])
    heads = shapes([32, 128, 64], [32, 64, 128])

    def fused(rank):
        with rank.span("aten::scaled_dot_product_attention"):
            rank.op(4000, "aten::_flash_attention_forward", "flash_fwd")

    def eager(rank):
        rank.op(8000, "aten::bmm", GEMM, heads)
        rank.op(1000, "aten::div", ELEMENTWISE, scores)
        rank.op(5000, "aten::_softmax", "SoftMax", scores)

    def program(rank, attention):
        rank.op(500)
        attention(rank)

    found = compare(job(program, attention=fused), job(program, attention=eager))
    assert moved(found) == [("attention", "other_kernel", 10_000)]
    assert found.verdict == "slower" and not [n for n in found.notes if n.level == "warning"]


def in_modules(rank, body):
    with rank.frame("nn.Module: Net_0"):
        for number in range(3):
            with rank.frame(f"nn.Module: Block_{number}"):
                body(rank)


def test_eager_against_compiled_meets_at_the_common_module(compare):
    def eager(rank):
        with rank.frame("nn.Module: Linear_0"):
            rank.op(3000)
        with rank.frame("nn.Module: Norm_0"):
            rank.op(600, "aten::mul", ELEMENTWISE)
            rank.op(400, "aten::add", ELEMENTWISE)

    def compiled(rank):
        with rank.span("Torch-Compiled Region: 0/0"):
            rank.op(3000)
            rank.op(300, "triton_poi_fused_add_mul_0", "triton_poi_fused_add_mul_0")

    old = job(in_modules, body=eager)
    new = job(in_modules, body=compiled)
    found = compare(old, new)
    assert moved(found) == [("compiled code", "other_kernel", -2100)]
    assert found.rows["module"][0] == "Net/Block" and found.verdict == "faster"
    assert moved(compare(old, new, by="module")) == [("Net/Block", "other_kernel", -2100)]


def test_by_module_and_by_phase(compare):
    def body(mlp):
        def block(rank):
            for name, length in (("Attention", 2000), ("Mlp", mlp)):
                with rank.frame(f"nn.Module: {name}_0"):
                    rank.op(length)

        return job(in_modules, body=block)

    assert top(compare(body(1000), body(1400)), "module") == ("aten::mm", "slower", "Net/Block/Mlp")
    assert moved(compare(body(1000), body(1400), by="module")) == [
        ("Net/Block/Mlp", "slower", 1200)
    ]
    assert moved(compare(body(1000), body(1400), by="phase")) == [("forward", "slower", 1200)]


def test_a_graph_pairs_with_the_ops_that_it_captured(compare):
    def eager(rank):
        for number in range(20):
            rank.op(20, f"aten::op{number}", f"graph_kernel_{number}", host=200)

    found = compare(job(eager), job(lambda rank: rank.graph([20] * 19 + [320])))
    assert [(name, change) for name, change, _ in moved(found)] == [
        ("launching", "waiting"),
        ("aten::op19", "slower"),
    ]
    assert found.verdict == "faster"


def test_another_vendor(compare):
    def program(rank, library, kernel, length):
        rank.op(length, f"aten::{library}_convolution", kernel)

    old = job(program, library="cudnn", kernel="sm90_xmma_fprop", length=1000)
    found = compare(old, job(program, library="miopen", kernel="igemm_fwd_gtc", length=1700))
    assert moved(found) == [("aten::cudnn_convolution", "other_kernel", 700)]


def test_kernels_with_no_op_pair_by_what_they_do(compare):
    def bare(*kernels):
        return job(lambda rank: [rank.launch(*each) for each in kernels])

    old = bare((GEMM, 1000), ("cunn_SoftMaxForward", 500))
    found = compare(old, bare(("Cijk_Alik_Bljk_MT256", 1300), ("softmax_warp", 400)))
    assert moved(found) == [
        ("matmul kernels", "other_kernel", 300),
        ("softmax kernels", "other_kernel", -100),
    ]


@pytest.mark.parametrize(
    "names",
    [
        ("triton_poi_fused_add_mul_3", "triton_poi_fused_add_mul_17"),
        ("triton__0d1d2d3de", "triton__0d1d2"),
        ("loop_add_fusion_2", "loop_add_fusion.kd"),
        ("fusion.12", "fusion.7.clone"),
        ("void ns::norm_kernel<float, 4>(float*)", "void ns::v2::norm_kernel<half, 8>(half*, int)"),
    ],
)
def test_names_that_are_one_kernel(names):
    assert stable_kernel(names[0]) == stable_kernel(names[1])


def test_names_that_are_not():
    names = ["volta_sgemm_128x64_nn", "volta_sgemm_128x32_nn", ELEMENTWISE, FILL, "conv1", "conv2"]
    assert len(set(map(stable_kernel, names))) == len(names)
    assert split_scope("jit(f)/jit(main)/layer_3/dot_general") == ("jit(f)/layer", "dot_general")
    assert split_scope("model/dense_1/MatMul:MatMul") == ("model/dense", "MatMul")


def test_a_long_run_is_sampled_and_the_remainder_says_what_that_costs(compare, monkeypatch):
    old, new = (with_lengths(noisy(seed, 60, length)) for seed, length in ((1, 1e4), (2, 1.2e4)))
    whole = compare(old, new)
    monkeypatch.setattr(attribution, "_MAX_RECORDS", 30)
    found = compare(old, new)
    assert "sampled" in kinds_of(found.notes) and "sampled" not in kinds_of(whole.notes)
    assert found.delta_ns == whole.delta_ns == found.rows["delta_ns"].sum() + found.remainder_ns
    assert abs(whole.remainder_ns) < 5 < abs(found.remainder_ns) < found.delta_ns / 100


def test_memory_at_the_peak(compare):
    def program(rank, size):
        with rank.span("aten::mm"):
            rank.memory(1, size, 1000 + size, 9000)
            rank.launch(GEMM, 100)
        rank.memory(1, -size, 1000, 9000)

    small, large = (partial(job, program, size=size) for size in (4000, 4400))
    found = compare(small(), large(), fail_memory_above="5%")
    assert (found.delta_bytes, found.failed, found.verdict) == (400, True, "same")
    assert found.memory.rows() == [("activation", "aten::mm", 400, 4000, 4400)]
    assert not compare(small(), large(), fail_memory_above="1kB").failed
    assert not compare(large(), small(), fail_memory_above="0%").failed


def test_settings_that_both_sides_record(tmp_path, cli):
    old = traces.write(
        tmp_path / "a.json",
        traces.training(),
        cupti_version=22,
        with_stack=1,
        record_shapes=1,
        host_name="a",
    )
    new = traces.write(
        tmp_path / "b.json", traces.training(), cupti_version=26, record_shapes=1, host_name="b"
    )
    found = cli("compare", old, new, "--json").json
    assert found["settings"] == [{"name": "cupti_version", "old": "22", "new": "26"}]
    assert "other_profiling" in {note["kind"] for note in found["notes"]}


@pytest.mark.parametrize(("cupti", "warns"), [(22, True), (14, False)])
def test_stacks_against_no_option_at_all(tmp_path, cupti, warns):
    old = traces.write(tmp_path / "a.json", traces.training(), cupti_version=cupti)
    new = traces.write(tmp_path / "b.json", traces.training(), cupti_version=22, with_stack=1)
    assert ("other_profiling" in traces.kinds_of(steplens.compare(old, new).notes)) == warns


def test_ranks_and_steps_from_an_iterator_narrow_both_sides(compare):
    found = compare(job(), job(mm=4000), rank=iter([0]), steps=iter([6, 7]))
    assert found.delta_ns == 3 * 1000 * traces.US
