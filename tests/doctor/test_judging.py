"""What the doctor makes of given measurements, and how ranks share results."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from steplens.doctor import hardware_checks, setup_checks, tool_checks, worker
from steplens.doctor.hardware_checks import compare_with_catalogue, judge_links, link_rounds
from steplens.doctor.job import DoctorJob, JobDevice, PeerSilentError
from steplens.doctor.orders import Journal
from steplens.doctor.results import OPTIONAL_CHECKS, SETUP_CHECKS, CheckResult
from tests.servers import eventually

H100 = "NVIDIA H100 80GB HBM3"


def gpus(count, per_host=8):
    return [
        JobDevice(n, n, f"node{n // per_host}", f"cuda:{n % per_host}", H100, f"id{n}")
        for n in range(count)
    ]


def test_every_listed_check_exists():
    assert tuple(worker.CHECKS) == SETUP_CHECKS + OPTIONAL_CHECKS


@pytest.mark.parametrize(
    ("product", "tflops", "gb_s", "advice"),
    [
        (H100, 660, 2900, None),
        (H100, 200, 2900, "power limit"),
        (H100, 660, 1200, "power limit"),
        (H100, 1400, 2900, "does not fit"),
        ("NVIDIA Z9000", 660, 2900, "calibrate"),
    ],
)
def test_rates_against_the_catalogue(product, tflops, gb_s, advice):
    result = compare_with_catalogue(product, "bf16", {"matmul": tflops, "copy": gb_s}, False)
    assert result.status == ("warning" if advice else "ok")
    # NVIDIA's sheet has 989 TFLOP/s and 3.35 TB/s.
    assert advice in result.fix if advice else "(67%)" in result.message and "87%" in result.message


def devices_result(device_type, matmul, copy):
    job = DoctorJob(SimpleNamespace(device_type=device_type), 0, None, None)
    job.devices = gpus(len(matmul))
    job.rates = {"matmul": matmul, "copy": copy}
    return hardware_checks.check_devices(job)


def test_a_gpu_that_heats_up_or_has_slow_memory_is_named():
    matmul = [[640, 660, 650, 655], [690, 500, 480, 470], [620] * 4, [670] * 4]
    result = devices_result("cuda", matmul, [[2900], [2900], [2900], [2000]])
    assert (result.status, result.ranks) == ("failed", [1, 3])
    assert "rank 1 (cuda:1 on node0) multiplies at 490 TFLOP/s, 75%" in result.message
    assert devices_result("cuda", [matmul[0], *matmul[2:]], [[2900]] * 3).status == "ok"


@pytest.mark.parametrize(
    ("slow_rounds", "status"), [(5, "ok"), (9, "skipped"), (12, "failed"), (16, "failed")]
)
def test_a_cpu_is_slow_only_if_it_is_behind_in_most_rounds(slow_rounds, status):
    # Another program halves every rank's rate in every second round.
    usual = [8, 4] * 8
    own = [rate / 2 if at < slow_rounds else rate for at, rate in enumerate(usual)]
    assert devices_result("cpu", [usual, own, usual], [[1]] * 3).status == status


@pytest.mark.parametrize("count", [2, 3, 8, 12, 16, 24, 1024])
def test_links_cover_each_host_and_join_all_hosts_in_few_rounds(count):
    rounds = list(link_rounds(gpus(count)))
    assert len(rounds) <= 10
    assert all(len({end for link in own for end in link}) == 2 * len(own) for own in rounds)
    pairs = {(a.rank, b.rank) for own in rounds for a, b in own}
    assert pairs >= set(itertools.combinations(range(min(count, 8)), 2))
    leaving = {rank for pair in pairs for rank in pair if pair[0] // 8 != pair[1] // 8}
    assert count <= 8 or count % 8 or leaving == set(range(count))


def links_result(count, rate_of):
    links = [link for own in link_rounds(gpus(count)) for link in own]
    usual = {link: 300 if link[0].host == link[1].host else 45 for link in links}
    return judge_links({(a, b): usual[a, b] * rate_of(a.rank, b.rank) for a, b in links}, 0.6)


def test_a_slow_link_or_adapter_is_named():
    assert links_result(16, lambda a, b: 1).message.startswith("300 GB/s within a host, 45 GB/s")
    link = links_result(8, lambda a, b: 0.5 if (a, b) == (2, 5) else 1)
    assert link.ranks == [2, 5] and "150 GB/s, 50% of" in link.message
    for count in (16, 64):
        adapter = links_result(count, lambda a, b: 0.2 if 11 in (a, b) and a // 8 != b // 8 else 1)
        assert adapter.ranks == [11] and "(cuda:3 on node1) to other hosts" in adapter.message


def test_crossing_rails_is_no_fault_but_no_nvlink_is_a_warning():
    assert links_result(16, lambda a, b: 0.4 if a ^ b == 9 else 1).status == "ok"
    assert "NCCL_P2P_DISABLE" in links_result(8, lambda a, b: 0.1).fix


@pytest.fixture
def on_ranks(tmp_path):
    """Runs a function as each of three ranks, in threads that share a store."""
    store = {}
    changed = threading.Condition()

    def put(key, text):
        with changed:
            store[key] = text
            changed.notify_all()

    def get(key, seconds):
        with changed:
            return changed.wait_for(lambda: store.get(key), seconds)

    def run(act, seconds=60, devices=None):
        def as_rank(rank):
            own = [(devices or gpus(3))[rank]]
            backend = SimpleNamespace(rank=rank, world_size=3, put=put, get=get, devices=own)
            return act(DoctorJob(backend, time.time() + seconds, tmp_path, tmp_path / f"of{rank}"))

        store.clear()
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(as_rank, range(3)))

    return run


def checked(job, name):
    return worker.run_check(job, name, Journal(job.scratch))


def test_one_ranks_error_ends_the_check_on_all_and_the_next_one_runs(on_ranks, monkeypatch):
    def fragile(job):
        job.gather()
        if job.backend.rank == 2:
            raise RuntimeError("NCCL error in: x.cpp\nLast error:\nsee https://me:pw@host/x")
        if job.backend.rank == 0:
            eventually(lambda: Journal(job.scratch).read("error"))
            raise RuntimeError("Connection closed by peer")
        job.gather()
        return CheckResult("links", "ok", "")

    monkeypatch.setitem(worker.CHECKS, "links", fragile)
    for failed, passed in on_ranks(lambda job: (checked(job, "links"), checked(job, "ranks"))):
        assert (failed.status, failed.ranks, passed.status) == ("failed", [2], "ok")
        assert failed.message.endswith("NCCL error in: x.cpp: see https://***@host/x.")


@pytest.mark.parametrize(("patience", "named"), [(0, [1, 2]), (600, [])])
def test_a_silent_rank_is_named_if_it_had_time(on_ranks, monkeypatch, patience, named):
    monkeypatch.setattr("steplens.doctor.job._MIN_SILENCE_SECONDS", patience)

    def act(job):
        with pytest.raises(PeerSilentError) as silence:
            job.gather()
        return silence.value.ranks

    assert on_ranks(lambda job: job.backend.rank == 0 and act(job), seconds=0)[0] == named


def test_two_ranks_on_one_gpu(on_ranks):
    devices = [each._replace(serial="same") if each.rank else each for each in gpus(3)]
    result = on_ranks(lambda job: checked(job, "ranks"), devices=devices)[0]
    assert (result.status, result.ranks) == ("failed", [1, 2])


def test_a_rank_that_does_not_see_the_folder(on_ranks, monkeypatch):
    assert on_ranks(lambda job: checked(job, "folder"))[0].status == "ok"
    here = threading.local()
    monkeypatch.setattr(setup_checks, "_appears", lambda _: here.rank != 2)

    def act(job):
        here.rank = job.backend.rank
        return checked(job, "folder"), checked(job, "checkpoint")

    folder, checkpoint = on_ranks(act)[0]
    assert (folder.status, folder.ranks, checkpoint.status) == ("failed", [2], "skipped")


GPU_READINGS = {
    "memory_bytes": 2e9,
    "clock_hertz": 1.98e9,
    "power_watts": 690,
    "temperature_celsius": 71,
}


@pytest.mark.parametrize(
    ("readings", "error", "status", "words"),
    [
        (GPU_READINGS | {"power_cap": 1}, None, "ok", "1,980 MHz, 690 W, 71 C"),
        (GPU_READINGS | {"heat": 1}, None, "warning", "throttled: heat"),
        ({"memory_bytes": 2e9}, None, "warning", "does not give clock_hertz"),
        ({"memory_bytes": 2e9}, "amdsmi is not installed", "warning", "amdsmi is not installed"),
    ],
)
def test_a_gpus_sensors(monkeypatch, readings, error, status, words):
    sensors = SimpleNamespace(clocks_error=error, read=lambda: {"0": readings})
    monkeypatch.setattr(tool_checks, "Sensors", lambda _: sensors)
    backend = SimpleNamespace(framework="torch", device_type="cuda", wait=lambda _: None)
    backend.training_step = lambda *_: time.time
    result = tool_checks.check_sensors(DoctorJob(backend, 0, None, None))
    assert result.status == status and words in result.message
