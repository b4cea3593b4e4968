"""What the PyTorch reader makes of each sort of record."""

import json

import pytest

import steplens
from tests.traces import (
    ALL_REDUCE,
    US,
    annotation,
    by_name,
    flow,
    kernel,
    kinds_of,
    launch,
    op,
    span,
    step,
    training,
    write,
)

OLD_CATEGORIES = {"cpu_op": "Operator", "user_annotation": "Operator", "cuda_runtime": "Runtime"}
GROUPS = {
    "rank": 0,
    "pg_config": [{"pg_name": "3", "pg_desc": "tp", "pg_size": 2, "ranks": [0, 4]}],
}


def test_the_2021_schema_gives_the_same_steps(open_events):
    def aged(event):
        if event["cat"] == "kernel":
            return event | {"cat": "Kernel", "tid": f"stream {event['tid']}"}
        return event | {
            "cat": OLD_CATEGORIES.get(event["cat"], event["cat"]),
            "tid": str(event["tid"]),
        }

    assert open_events(list(map(aged, training()))).steps().equals(open_events(training()).steps())


@pytest.mark.parametrize(
    ("name", "category"),
    [("cuLaunchKernelEx", "cuda_driver"), ("hipExtModuleLaunchKernel", "cuda_runtime")],
)
def test_launch_names(open_events, name, category):
    calls = [span(name, 2 + at, 1, category, {"correlation": at}) for at in (0, 3)]
    run = open_events([op("mm", 0, 10), *calls, kernel("k", 20, 5, 0)])
    assert run.kernels()["op"].to_list() == ["mm"]
    assert kinds_of(run.notes)["lost_kernels"] == 1


@pytest.mark.parametrize(
    ("edges", "lost"),
    [
        ({}, 3),
        ({20: "cudaStreamBeginCapture", 40: "cudaStreamEndCapture"}, 2),
        ({20: "hipStreamBeginCapture"}, 1),
        ({20: "cuStreamEndCapture", 40: "cuStreamBeginCapture_v2"}, 1),
        ({20: "cudaStreamIsCapturing", 40: "cudaStreamGetCaptureInfo"}, 3),
    ],
)
def test_a_launch_into_a_graph_being_captured_is_not_lost(open_events, edges, lost):
    calls = [launch(100 + at, at, name=name) for at, name in edges.items()]
    bare = [launch(2, 10), launch(3, 30, tid=2), launch(4, 50)]
    run = open_events([launch(1, 0), kernel("k", 2, 5, 1), *calls, *bare])
    assert kinds_of(run.notes)["lost_kernels"] == lost


def test_a_driver_call_inside_a_runtime_call_is_one_launch(open_events):
    inner = span("cuLaunchKernel", 3, 1, "cuda_driver", {"correlation": 2})
    run = open_events([op("mm", 0, 10), launch(1, 2, dur=4), inner, kernel("k", 20, 5, 2)])
    assert run.kernels()["op"].to_list() == ["mm"]
    assert "lost_kernels" not in kinds_of(run.notes)


def test_an_empty_memset_is_no_lost_launch(open_events):
    run = open_events([launch(1, 0), kernel("k", 5, 5, 1), launch(2, 2, name="cudaMemsetAsync")])
    assert run.steps()["complete"].all()


@pytest.mark.parametrize(("first_id", "owner"), [(7, "add"), (99, None)])
def test_external_ids_are_used_only_where_they_prove_right(open_events, first_id, owner):
    ops = [op("mm", 0, 5, {"External id": 7}), op("add", 6, 2, {"External id": 8})]
    linked = kernel("linked", 10, 5, 1, args={"External id": first_id})
    run = open_events(
        [*ops, launch(1, 1), linked, kernel("orphan", 20, 5, args={"External id": 8})]
    )
    assert by_name(run.kernels(), "op")["orphan"] == owner


def test_syncs_and_annotations_on_the_device_are_not_work(open_events):
    wait = kernel("Stream Wait Event", 0, 50, 2, cat="cuda_sync", args={"wait_on_stream": 20})
    mirrored = kernel("ProfilerStep#1", 0, 90, cat="gpu_user_annotation")
    window = span("PyTorch Profiler (0)", 0, 9999, "Trace", pid="Spans", tid="PyTorch Profiler")
    call = launch(2, 1, name="cudaStreamWaitEvent")
    run = open_events([step(1, 0, 100), call, wait, mirrored, window, kernel("k", 10, 5)])
    assert run.summary().ranks.select("steps", "device_busy_ns").row(0) == (1, 5 * US)
    query = "select l.name from events s join events l on l.id = s.launch where s.kind = 'sync'"
    assert run.sql(query).item() == "cudaStreamWaitEvent"


def test_a_host_thread_and_a_stream_may_share_their_ids(open_events):
    run = open_events([span("f", 0, 50, "cpu_op", pid=0, tid=7), kernel("k", 10, 5)])
    assert run.table("tracks")["device"].to_list() == [None, "0"]
    assert run.table("events")["parent"].to_list() == [None, None]


def test_device_properties(open_events):
    listed = [{"id": 0, "name": "MI300X", "numSms": 304, "totalGlobalMem": 2**37}]
    run = open_events([kernel("k", 0, 5, device=2)], deviceProperties=listed)
    columns = ("device", "name", "multiprocessors", "memory_bytes")
    assert run.table("devices").select(columns).rows() == [("2", "MI300X", 304, 2**37)]
    mixed = [*listed, {"id": 1, "name": "MI250"}]
    run = open_events([kernel("k", 0, 5, device=2)], deviceProperties=mixed)
    assert run.table("devices")["name"].to_list() == [None]


def collectives(run):
    columns = ("operation", "in_bytes", "out_bytes", "group_name", "group_size", "group_ranks")
    return run.table("collectives").select(columns).rows()


@pytest.mark.parametrize("on_kernel", [True, False])
def test_collective_metadata(open_events, on_kernel):
    stated = {"Collective name": "_allgather_base", "In msg nelems": 10, "Out msg nelems": 20}
    stated |= {"dtype": "BFloat16", "Process Group Name": "3", "Process Group Ranks": "[0, ...]"}
    events = [
        op("record_param_comms", 0, 10, None if on_kernel else stated),
        annotation("nccl:_all_gather_base", 1, 8),
        launch(1, 2),
        kernel("ncclDevKernel_Generic(args)", 20, 5, 1, args=stated if on_kernel else None),
    ]
    run = open_events(events, distributedInfo=GROUPS)
    assert collectives(run) == [("all_gather", 20, 40, "3", 2, "[0,4]")]


def test_collectives_without_metadata(open_events):
    shapes = {"Input Dims": [[4, 8]], "Input type": ["long int"]}
    events = [
        annotation("gloo:all_reduce", 0, 9, shapes, tid=3),
        annotation("nccl:all_to_all", 0, 9, shapes),
        launch(1, 2),
        kernel("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", 20, 5, 1),
        kernel("ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL", 30, 5),
    ]
    assert [row[:4] for row in collectives(open_events(events))] == [
        ("all_reduce", 256, 256, None),
        ("all_to_all", 256, None, None),
        ("reduce_scatter", None, None, None),
    ]


@pytest.mark.parametrize(
    ("name", "communicates"),
    [
        (ALL_REDUCE, True),
        ("rccl_main_kernel(ncclDevComm*)", True),
        ("void deep_ep::internode::dispatch<false, 4>(int4*)", True),
        ("void dpsk::ep::internode::combine<8>(int4*)", True),
        ("void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)", True),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)", True),
        ("c10d::nvshmem_extension::allToAllV_2d(void*)", True),
        ("void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)", False),
        ("triton_poi_fused_all_reduce_div_0", False),
        ("void at::native::reduce_kernel<512, 1>(int)", False),
    ],
)
def test_which_kernels_communicate(open_events, name, communicates):
    ranks = open_events([kernel(name, 0, 5)]).summary().ranks
    assert ranks["comm_ns"].item() == 5 * US * communicates


def test_a_users_rules_come_first_and_are_never_stale(tmp_path, cli, monkeypatch):
    trace = write(tmp_path / "t.json", [kernel("my_Ring_push", 0, 5), kernel(ALL_REDUCE, 9, 3)])
    rules = tmp_path / "rules.toml"
    rules.write_text(
        '[[kernel]]\npattern = "ring_push"\noperation = "send"\n'
        '[[kernel]]\npattern = "^nccl"\nkind = "compute"\n',
        encoding="utf-8-sig",
    )
    assert cli(trace, "--json").json["ranks"][0]["comm_ns"] == 3 * US
    assert cli(trace, "--json", "--rules", rules).json["ranks"][0]["comm_ns"] == 5 * US
    monkeypatch.setenv("STEPLENS_RULES", str(rules))
    assert steplens.open(trace).table("collectives")["operation"].to_list() == ["send"]


@pytest.mark.parametrize("rules", ["[[kernel", '[[kernel]]\npattern = "("', "[[kernel]]\nname = 1"])
def test_bad_rules_get_one_line(tmp_path, training_file, cli, rules):
    (tmp_path / "rules.toml").write_text(rules)
    assert "rules.toml" in cli(training_file, "--rules", tmp_path / "rules.toml").refusal


def test_memory_events_old_and_new(open_events):
    def memory(ts, **args):
        return {"ph": "i", "name": "[memory]", "pid": 100, "tid": "1", "ts": ts, "args": args}

    totals = {"Total Allocated": 900, "Total Reserved": 2048, "Addr": 2**63 - 8}
    new = memory(2, **{"Device Type": 1, "Device Id": 3, "Bytes": 512}, **totals)
    old = memory(2, **{"Device Type": 0, "Device Id": -1, "Bytes": -8})
    run = open_events([op("aten::empty", 0, 5), new | {"cat": "cpu_instant_event"}, old])
    assert run.table("allocations").drop("rank", "capture").rows() == [
        (1, 2 * US, "3", 2**63 - 8, 512, 900, 2048),
        (2, 2 * US, "cpu", None, -8, None, None),
    ]
    assert run.table("events")["parent"].to_list() == [None, 0, 0]


def test_a_memory_event_that_is_written_as_a_span_is_an_instant(open_events):
    args = {"Device Type": 0, "Device Id": -1, "Bytes": 64}
    memory = op("[memory]", 2, 7) | {"cat": "cpu_instant_event", "args": args}
    run = open_events([op("aten::add", 0, 10), memory, op("aten::copy_", 4, 2)])
    assert run.table("allocations")["bytes"].to_list() == [64]
    assert run.table("events")["parent", "duration_ns"].rows()[1:] == [(0, 0), (0, 2 * US)]


def test_counters(open_events):
    sample = {"ph": "C", "name": "mem", "pid": 1, "tid": 1}
    samples = [{"used": 1.5, "Bytes": 7, "label": "x"}, {"used": "2"}]
    run = open_events([sample | {"ts": ts, "args": args} for ts, args in enumerate(samples)])
    assert run.table("counters").select("series", "time_ns", "value").rows() == [
        ("Bytes", 0, 7.0),
        ("used", 0, 1.5),
        ("used", US, 2.0),
    ]
    assert run.summary().ranks["device_busy_ns"].item() is None


def test_backward_links_from_flows_or_sequence_numbers(open_events):
    flows = [flow("s", 1, 22), flow("f", 1, 51, tid=2), flow("f", 2, 91)]
    query = (
        "select l.kind, s.name, t.name from links l "
        "join events s on s.id = l.source join events t on t.id = l.target"
    )
    for events in (training(1), training(1) + flows):
        assert open_events(events).sql(query).rows() == [("backward", "aten::mm", "MmBackward0")]
    assert kinds_of(open_events(training(1) + flows).notes)["loose_flows"] == 1


def test_no_argument_is_lost(open_events):
    args = {"Ev Idx": 5, "External id": 2**70, "correlation": "text", "rare": {"a": [1.5, None]}}
    run = open_events([op("mm", 0, 5, args)])
    lifted = dict(run.table("arg_values").select("key", "value").rows())
    assert json.loads(run.table("args")["json"].item()) | lifted == args


def test_any_other_chrome_trace_opens_as_tracks(open_events):
    named = {"ph": "M", "name": "thread_name", "pid": 1, "tid": 2, "args": {"name": "compiler"}}
    run = open_events([named, span("parse", 0, 5, "v8", pid=1, tid=2), {"ph": "O", "ts": 1}])
    assert run.table("tracks")["name"].to_list() == ["compiler"]
    assert by_name(run.ops(), "host_ns") == {"parse": 5 * US}
    assert run.steps()["idle_ns"].to_list() == [None]
    assert {"generic_trace", "unread_records"} <= kinds_of(run.notes).keys()


@pytest.mark.parametrize(
    "junk", [None, -1, 1e99, 10**30, "x", "\ud800", [], [[{}]], {"a": 1}, True]
)
def test_fields_of_the_wrong_type_never_crash(tmp_path, cli, junk):
    keys = ["Input Dims", "Input type", "Call stack", "device", "bytes", "grid", "correlation"]
    keys += ["est. achieved occupancy %", "Collective name", "In msg nelems", "dtype", "name"]
    keys += ["Process Group Ranks", "Process Group Name", "Group size", "Device Id", "Bytes"]
    events = training(2)
    events += [event | {"args": dict.fromkeys(keys, junk)} for event in training(1, start=200)]
    events += [
        op("x", 5, 1) | {key: junk} for key in ("ph", "cat", "name", "pid", "ts", "dur", "args")
    ]
    group = dict.fromkeys(["pg_name", "pg_desc", "pg_size", "ranks"], junk)
    path = write(
        tmp_path / "t.json",
        events,
        distributedInfo={"rank": junk, "world_size": junk, "pg_config": [group, junk]},
        deviceProperties=[dict.fromkeys(["id", "name", "numSms"], junk), junk],
        baseTimeNanoseconds=junk,
        host_name=junk,
    )
    assert cli(path, "--json").json["ranks"][0]["steps"] == 3
    for command in (["steps"], ["ops", "--by", "shape"], ["kernels"], ["modules"]):
        assert cli(*command, path).code == 0
    assert cli("export", path, "-o", tmp_path / "out.json").code == 0
    assert cli(tmp_path / "out.json", "--json").json["ranks"][0]["steps"] == 3


@pytest.mark.parametrize("offset", [0, 1_000_000])
def test_a_stream_sync_names_its_stream_on_whichever_track_it_is_drawn(open_events, offset):
    events = [step(0, 0, 100), launch(1, 5), kernel("slow", 10, 50, 1), launch(2, 7)]
    events += [kernel("other", 10, 5, 2, stream=8), launch(3, 20, 42, "cudaStreamSynchronize")]
    events += [kernel("Stream Sync", 21, 40, 3, 7 + offset, cat="cuda_sync", args={"stream": 7})]
    events += [launch(4, 8, 1, "cudaEventRecord"), kernel("cudaEvent", 60, 0, 4, cat="cuda_event")]
    run = open_events(events)
    assert run.sql("select name from waits join events on awaited = events.id").rows() == [
        ("slow",)
    ]
    assert run.table("tracks")["device"].null_count() == 1


@pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
def test_a_batch_of_transfers_takes_its_sizes_and_peer_from_the_ops_before_it(tmp_path):
    def batch(number, at, peer, *transfers):
        stated = {"dtype": "Float", "Process Group Name": "0", "Group size": 4}
        for place, (name, count) in enumerate(transfers):
            end = "Dst Rank" if name == "send" else "Src Rank"
            own = {"Collective name": name, "In msg nelems": count, "Out msg nelems": count}
            yield op("record_param_comms", at + 2 * place, 1, stated | own | {end: peer})
        yield launch(number, at + 10)
        yield kernel("ncclDevKernel_SendRecv(ncclDevKernelArgsStorage)", at + 12, 2000, number)

    for rank in range(4):
        first, second = ("recv", "send") if rank % 2 else ("send", "recv")
        events = [step(0, 0, 9000), *batch(1, 10, rank ^ 1, (first, 100))]
        events += batch(2, 4000, rank ^ 1, (first, 100), (second, 5), (second, 2))
        write(tmp_path / f"{rank}.json", events, rank=rank, world_size=4)
    run = steplens.open(tmp_path)
    rows = run.table("collectives", rank=2)["operation", "peer", "in_bytes", "out_bytes"].rows()
    assert rows == [("send", 3, 400, 400), ("send_recv", 3, 400, 28)]
    assert (
        run.ranks()["stage"].to_list() == [0, 1, 0, 1] and run.ranks()["wait_ns"].null_count() == 0
    )
