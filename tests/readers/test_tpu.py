"""Hand-sized XPlanes of a TPU. Times are microseconds."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import steplens
from tests.formats import plane
from tests.traces import US, by_name, kinds_of

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
PS = 10**6


def hlo(name, start, duration, category, op=None, **stats):
    return (
        name,
        start,
        duration,
        {"hlo_category": category, **({"tf_op": op} if op else {}), **stats},
    )


def core(ops, **lines):
    return plane("/device:TPU:0", {"XLA Ops": ops} | lines)


LAYER = [
    hlo("convolution_bitcast_fusion.2", 0, 40, "convolution fusion", "jit(f)/conv/dot_general:"),
    hlo("fusion.7", 40, 20, "convolution fusion", "jit(f)/attention/dot_general:"),
    hlo("fusion.8", 60, 7, "convolution fusion", "jit(f)/stem/conv_general_dilated:"),
    hlo("RPA-bq_32-p_64-.1", 67, 25, "custom-call", "jit(f)/RPA-bq_32-p_64-/pallas_call:"),
    hlo("kernel.3", 92, 5, "custom-call", "jit(f)/jit(ragged_paged_attention)/k/pallas_call:"),
    hlo("jit_ragged_paged_attention_.1", 97, 2, "broadcast", "jit(ragged_paged_attention):"),
    hlo("copy.4", 99, 1, "data formatting", "jit(f)/dot_general:"),
    hlo("add_rsqrt_fusion", 100, 3, "loop fusion", "jit(f)/rsqrt:"),
    hlo("fusion.9", 103, 9, "all-reduce-scatter fusion", "jit(f)/dot_general:"),
    hlo("all_gather_kernel.1", 112, 4, "custom-call", "jit(f)/pallas_call:"),
    hlo("slice-done.1", 116, 6, "async-done"),
]


def test_kinds_come_from_the_compilers_category_and_the_frameworks_op(open_bytes):
    run = open_bytes(core(LAYER))
    kinds = run.kernels().select("kind", "total_ns").group_by("kind").sum()
    assert {kind: time // US for kind, time in kinds.rows()} == {
        "matmul": 60,
        "convolution": 7,
        "attention": 30,
        "layout": 3,
        "elementwise": 3,
        "collective": 13,
    }
    assert run.table("collectives")["operation"].to_list() == ["reduce_scatter", "all_gather"]
    assert run.steps()["exposed_copy_ns"].sum() == 6 * US


@pytest.mark.parametrize("command", ["kernels", "ops", "diagnose", "roofline", "comm", "summary"])
def test_no_command_speaks_of_gpus(tmp_path, cli, command):
    (path := tmp_path / "host.xplane.pb").write_bytes(core(LAYER))
    text = json.dumps(cli(command, path, "--json").json).replace("tensor_cores", "")
    assert not [word for word in ("GPU", "ROCm", "CUDA", "tensor-core", "torch.") if word in text]


def test_it_is_called_a_tpu_although_the_file_gives_no_model(open_bytes, tmp_path):
    run = open_bytes(core(LAYER))
    assert run.table("devices")["name"].to_list() == ["TPU"]
    assert run.kernels()["tensor_cores"].is_null().all()
    exported = run.export(tmp_path / "out.json")
    assert "TPU 0" in exported.read_text()
    assert steplens.open(exported).kernels().equals(run.kernels())


def test_ops_take_the_chips_times_and_other_lines_follow(open_bytes):
    """Eight ops of 10 lie end to end. The host's clock is 500 ahead, and 7 more at one boundary."""
    edges = [500, 510, 520, 537, 540, 550, 560, 570, 580]
    ops = [
        hlo(f"add.{n}", edges[n], edges[n + 1] - edges[n], "loop fusion",
            device_offset_ps=10 * n * PS, device_duration_ps=10 * PS)
        for n in range(8)
    ]  # fmt: skip
    run = open_bytes(core(ops, **{"XLA TraceMe": [("scope", 510, 27)]}))
    events = run.table("events").filter(run.table("events")["name"] != "scope")
    assert events.select("start_ns", "duration_ns").rows() == [
        (10 * n * US, 10 * US) for n in range(8)
    ]
    assert by_name(run.table("events"), "duration_ns")["scope"] == 20 * US
    assert "device_clock" not in kinds_of(run.notes)


def test_the_chips_lengths_count_without_its_offsets(open_bytes):
    ops = [("a", 0, 17, {"device_duration_ps": 10 * PS})]
    assert open_bytes(core(ops)).kernels()["total_ns"].to_list() == [10 * US]


@pytest.mark.parametrize("has_async_line", [False, True])
@pytest.mark.parametrize("categories", [("all-gather",) * 2, ("async-start", "async-done")])
def test_a_start_and_its_done_are_one_collective(open_bytes, categories, has_async_line):
    start = "%all-gather-start.1 = (f32[250], f32[1000]) all-gather-start(%x), "
    start += "replica_groups={{0,1,2,3}}"
    done = "%all-gather-done.8 = f32[1000] all-gather-done((f32[250]) %all-gather-start.1)"
    ops, spans = [], []
    for at in (0, 100):
        ops += [
            hlo(start, at, 2, categories[0]),
            hlo("fusion", at + 2, 60, "loop fusion"),
            hlo(done, at + 62, 38, categories[1], shape_with_layout="f32[1000]{0}"),
        ]
        spans.append(hlo(start, at, 100, categories[0]))
    run = open_bytes(core(ops, **({"Async XLA Ops": spans} if has_async_line else {})))
    calls = run.table("collectives").select("operation", "group_size", "in_bytes", "out_bytes")
    assert calls.rows() == [("all_gather", 4, 1000, 4000)] * 2
    parts = run.steps().select("compute_ns", "exposed_comm_ns", "overlapped_comm_ns").sum()
    assert parts.row(0) == (120 * US, 80 * US, 120 * US)
    assert len(run.table("events")) == len(ops) + (len(spans) if has_async_line else 0)


def test_a_done_whose_start_came_before_the_capture_is_still_communication(open_bytes):
    run = open_bytes(core([hlo("all-reduce-done.2", 0, 9, "async-done")]))
    assert run.steps()["exposed_comm_ns"].to_list() == [9 * US]


numbers = st.integers(0, 10**8) | st.integers(-(2**63), 2**63 - 1)
wild_ops = st.tuples(
    st.sampled_from(["all-reduce-start", "all-reduce-done", "send-done.1", "fusion"]),
    st.integers(0, 99),
    st.integers(0, 99),
    st.dictionaries(st.sampled_from(["device_offset_ps", "device_duration_ps"]), numbers),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(st.lists(wild_ops, min_size=1, max_size=6))
def test_any_chip_times_and_pairs_give_steps_that_add_up(open_bytes, ops):
    steps = open_bytes(core(ops, **{"XLA TraceMe": [("scope", 3, 20)]})).steps()
    parts = steps.select("compute_ns", "exposed_comm_ns", "exposed_copy_ns", "idle_ns")
    assert (parts.sum_horizontal() == steps["duration_ns"]).all()
