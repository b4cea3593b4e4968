"""Every route on a Paddle trace small enough to check by hand."""

import json

import pytest

from tests.compat.visualdl.client import Client, cells, client_of
from tests.formats import EPOCH_NS, paddle_event, paddle_text

GEMM, NCCL = "volta_s884gemm", "ncclKernel_AllReduce"
GPU = {"id": 0, "name": "V100", "totalGlobalMem": 2**34, "computeMajor": 7, "computeMinor": 0}
LOAD = {"Process Cpu Utilization": "0.5", "System Cpu Utilization": "-nan"}
PLACE = "Place(gpu:0)"


def memory(at, category, address, size, allocated):
    args = {"place": PLACE, "addr": str(address), "increase_bytes": size}
    args |= {"current_allocated": allocated, "current_reserved": 8192, "peak_allocated": 4096}
    place = {"pid": 9, "tid": "9(C++)", "ts": EPOCH_NS // 1000 + at}
    return {"name": "[memory]", "ph": "i", "cat": category, **place, "args": args}


def launched(name, at, start, duration, **args):
    args |= {"correlation__id": at, "grid": [4, 1, 1], "block": [128, 1, 1]}
    return [
        paddle_event("cudaLaunchKernel", "CudaRuntime", at, 1, correlation__id=at),
        paddle_event(name, "Kernel", start, duration, 7, **args),
    ]


def step(number, at, loading=20):
    """Of 100: two forward ranges of 10, backward 20, and kernels 35-55, 55-65 and 60-80."""
    traits = {"blocks per SM": 0.5, "theoretical achieved occupancy %": 25}
    stack = 'File "train.py", line {}, in main\n  model(x)'.format
    first = {"input_shapes": {"x": [[-1, 4]]}, "callstack": stack(3)}
    second = {"input_shapes": {"x": [[8, 4]]}, "callstack": stack(5)}
    return [
        paddle_event(f"ProfileStep#{number}", "ProfileStep", at, 100),
        paddle_event("loader", "Dataloader", at, loading),
        paddle_event("Net", "Forward", at + 30, 10),
        paddle_event("mat-mul", "Operator", at + 31, 8, **first),
        paddle_event("mat-mul infer_meta", "OperatorInner", at + 31, 1),
        paddle_event("mat-mul compute", "OperatorInner", at + 33, 4),
        *launched(GEMM, at + 34, at + 35, 20, **traits),
        paddle_event("Loss", "Forward", at + 40, 10),
        paddle_event("head", "PythonUserDefined", at + 41, 6),
        paddle_event("mat-mul", "Operator", at + 42, 4, **second),
        *launched(GEMM, at + 43, at + 55, 10, **traits),
        paddle_event("Gradient Backward", "Backward", at + 50, 20),
        paddle_event("c_allreduce_sum", "Operator", at + 52, 3, tid="10(C++)"),
        *(
            event | {"tid": "10(C++)"} if event["cat"] == "CudaRuntime" else event
            for event in launched(NCCL, at + 53, at + 60, 20)
        ),
    ]


def job(events, span="4"):
    return paddle_text(events, span_indx=span, deviceProperties=[GPU], ExtraInfo=LOAD)


RECORDS = [
    memory(34, "ReservedAllocate", 16, 8192, 0),
    memory(35, "Allocate", 16, 2048, 2048),
    memory(44, "Allocate", 32, 1024, 3072),
    memory(60, "Free", 16, -2048, 1024),
    memory(205, "Free", 48, -512, 512),
]
JOB = job([*step(2, 0), *step(3, 100), *RECORDS])


@pytest.fixture
def ask(tmp_path):
    return client_of(tmp_path, JOB)


def test_navigation(ask, tmp_path):
    assert ask("runs") == [str(tmp_path)] and ask("component_tabs") == ["profiler"]
    assert ask("views") == ["Overview", "Operator", "GPU Kernel", "Distributed", "Trace", "Memory"]
    assert (ask("workers", view="Memory"), ask("spans", worker="All")) == (["w"], ["4"])
    assert ask("timeunits") == ["ns", "us", "ms", "s"]
    assert ask("trace") == json.loads(JOB)


def test_environment(ask):
    device = {"name": "V100", "memory": "16.0 GB", "compute_capability": "7.0"}
    usage = {"utilization": 50, "sm_efficiency": 15, "achieved_occupancy": 25}
    assert ask("overview/environment") == {
        "device_type": "GPU",
        "CPU": {"process_utilization": 50, "system_utilization": None},
        "GPU": device | usage | {"tensor_core_percentage": 60},
        "num_workers": 1,
    }


def test_stages(ask):
    model = ask("overview/model_perspective")
    assert cells(model["cpu"], "name", "calls", "total_time", "ratio") == [
        ("ProfileStep", 2, 200, 100),
        ("Dataloader", 2, 40, 20),
        ("Forward", 4, 40, 20),
        ("Backward", 2, 40, 20),
        ("Other", 2, 80, 40),
    ]
    assert [row["total_time"] for row in model["gpu"]] == [100, 0, 60, 40, 0]
    per_step = ask("overview/model_perspective_perstep", device_type="CPU")
    assert (per_step["steps"], per_step["data"]) == ([2, 3], [[20, 20]] * 3 + [[40, 40]])


def test_event_types(ask):
    operators = ask("overview/event_type_perspective", device_type="cpu")["Operator"]
    assert operators["durations"] == {"key": ["Forward", "Backward"], "value": [24, 6]}
    assert ask("overview/event_type_model_perspective") == {
        "order": ["Operator", "CudaRuntime", "UserDefined", "OperatorInner", "Kernel"],
        "phase_type": ["ProfileStep", "Forward", "Backward"],
        "data": [[30, 24, 6], [6, 4, 2], [12, 12, 0], [10, 10, 0], [100, 60, 40]],
    }
    ranges = ask("overview/userdefined_perspective")["events"]
    assert cells(ranges, "name", "cpu_total_time", "gpu_total_time") == [("head", 12, 20)]


def test_operators(ask):
    top = ask("operator/pie", topk=1)["gpu"]
    assert cells(top, "name", "total_time", "ratio") == [("mat-mul", 60, 100)]
    parts = ask("operator/pie_expand", topk=0, device_type="cpu")["data"]
    assert parts == [[2, 0], [8, 0], [0, 0], [14, 6]]
    rows = ask("operator/table", group_by="op_name_input_shape", search_name="mat")["events"]
    assert cells(rows, "input_shape", "gpu_ratio") == [(["x:[[8, 4]]"], 20), (["x:[[-1, 4]]"], 40)]
    assert [child["cpu_ratio"] for child in rows[1]["children"]] == [12.5, 50]


def test_operators_past_the_twentieth_keep_their_parts(tmp_path):
    events = [paddle_event(f"op{n}", "Operator", 100 * n, 50 - n) for n in range(22)]
    events += [paddle_event("infer_meta", "OperatorInner", 100 * n + 1, 2) for n in range(22)]
    chart = client_of(tmp_path, job(events))("operator/pie_expand", topk=0, device_type="cpu")
    assert [row[20:] for row in chart["data"]] == [[4], [0], [0], [55]]


def test_stack_table(ask):
    rows = ask("operator/stack_table", op_name="mat-mul", group_by="op_name")["data"]
    assert cells(rows, "call_stack", "calls", "cpu_total_time", "gpu_total_time") == [
        (["train.py(3): main"], 2, 16, 40),
        (["train.py(5): main"], 2, 8, 20),
    ]
    assert [part["total_time"] for part in rows[0]["expends"]] == [2, 8]
    split = {"group_by": "op_name_input_shape", "input_shape": "x:[[8,4]]"}
    rows = ask("operator/stack_table", op_name="mat-mul", **split)["data"]
    assert cells(rows, "input_shape", "cpu_total_time") == [(["x:[[8, 4]]"], 8)]
    assert ask("operator/stack_table", op_name="mat")["data"] == []


def test_kernels(ask):
    rows = ask("kernel/pie", topk=0)["events"]
    assert cells(rows, "name", "ratio", "mean blocks per sm") == [(GEMM, 60, 0.5), (NCCL, 40, 0)]
    assert cells(ask("kernel/tensorcore_pie", topk=0)["events"], "calls") == [(4,), (2,)]
    rows = ask("kernel/table", group_by="kernel_name_attributes", search_name="gemm")["events"]
    assert cells(rows, "operator", "grid", "calls", "ratio") == [("mat-mul", "[4,1,1]", 4, 60)]


def test_distributed(ask):
    workers = ask("distributed/info")
    assert cells(workers, "process_id", "device_id", "utilization") == [("pid: 9", "GPU0", "50.0%")]
    assert ask("distributed/steps") == ["All", 2, 3]
    # The all-reduce's call is 52-55 and its kernel 60-80; the others run from 35 to 65.
    assert ask("distributed/histogram", step=3)["data"] == [[100], [23], [30], [8], [55]]
    assert ask.envelope("distributed/histogram", step=9)["status"] == -1


def test_memory(ask):
    assert len(ask("memory/curve", device_type="Place(nope)")) == 1
    assert cells(ask("memory/devices"), "device", "max_size", "max_allocation_size") == [
        (PLACE, 8, 4)
    ]
    curve = ask("memory/curve", device_type=PLACE)["Allocated"]
    assert curve[1:3] == [[35, 2, "mat-mul"], [44, 3, "mat-mul"]]
    blocks = ask("memory/memory_events", device_type=PLACE, max_size=2)["data"]
    assert cells(blocks, "MemoryAddr", "AllocatedEvent", "FreeEvent", "Duration") == [
        ("0x30", None, "(no event)", None),
        ("0x20", "mat-mul", None, None),
        ("0x10", "mat-mul", "Gradient Backward", 25),
    ]
    rows = ask("memory/op_memory_events", device_type=PLACE, search_name="mat")["data"]
    assert cells(rows, "MemoryType", "AllocationCount", "IncreasedSize") == [
        ("Reserved", 1, 8),
        ("Allocated", 2, 3),
    ]


def test_comparisons_are_per_step(tmp_path):
    longer = [*step(1, 0, loading=25), paddle_event("relu", "Operator", 47.5, 2)]
    client_of(tmp_path / "a", JOB), client_of(tmp_path / "b", job(longer, span="0"))
    sides = {"base_run": "a", "base_span": 4, "exp_run": str(tmp_path / "b"), "exp_span": 0}
    ask = Client(tmp_path, **sides, base_worker="w", exp_worker="w", time_unit="us")
    assert ask("comparison/phase")["cpu"] == [[100, 20, 20, 20, 40], [100, 25, 20, 20, 35]]
    assert ask("comparison/phase_diff")["cpu"] == [0, 5, 0, 0, -5]
    loader = ask("comparison/phase_table")["events"][1]
    assert (loader["name"], loader["cpu_diff_ratio"]) == ("Dataloader", 25)
    inner = ask("comparison/phase_inner", phase_name="Forward")
    assert inner["phase_type"] == ["others", "relu", "mat-mul"]
    assert (inner["cpu"], inner["gpu"]) == ([[8, 0, 12], [6, 2, 12]], [[0, 0, 30]] * 2)
    assert ask("comparison/phase_diff_inner", phase_name="Forward")["cpu"] == [-2, 2, 0]
    relu = ask("comparison/phase_table_inner", phase_name="Forward")["events"][1]
    assert (relu["base_calls"], relu["exp_calls"], relu["cpu_diff_ratio"]) == (0, 1, None)
    assert ask("comparison/phase_inner", phase_name="Optimization")["phase_type"] == []
    assert ask.envelope("comparison/phase_inner", phase_name="Lunch")["status"] == -1
    assert (ask("comparison/phase", exp_run="c"), ask("comparison/phase", exp_span=7)) == ([], None)


def test_times_follow_the_arguments_while_our_own_tables_follow_dur(tmp_path, open_bytes):
    text = job([paddle_event("relu", "Operator", 0, 8) | {"dur": 8.004}])
    (row,) = client_of(tmp_path / "logs", text)("operator/pie", topk=0, time_unit="ns")["cpu"]
    assert row["total_time"] == 8000
    assert open_bytes(text).table("events")["duration_ns"].to_list() == [8004]


@pytest.mark.parametrize("marker", [None, "ProfileStep"])
def test_a_trace_with_no_numbered_step_still_has_an_overview(tmp_path, marker):
    events = step(0, 0)[1:] + [paddle_event(marker, "ProfileStep", 0, 100)] * bool(marker)
    ask = client_of(tmp_path, job(events))
    assert "Overview" in ask("views")
    assert ask("overview/model_perspective")["gpu"][0]["total_time"] == 50


def test_a_cut_file_still_gives_a_trace_that_parses(tmp_path):
    events = client_of(tmp_path, JOB[: len(JOB) // 2])("trace")["traceEvents"]
    assert "mat-mul" in {event["name"] for event in events}
