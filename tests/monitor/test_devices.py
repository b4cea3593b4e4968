"""CUDA, NVML and amdsmi: against stand-ins that refuse to wait for the device."""

import ctypes
import json
import mmap
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from steplens import metrics
from steplens.monitor import Monitor, _clock
from steplens.monitor.job import read_job
from steplens.monitor.sensors import Sensors
from tests.monitor.jobs import seen
from tests.traces import kinds_of

MS = 1_000_000


class Gpu:
    """One stream, which has got as far as `passed_ms`."""

    def __init__(self):
        self.queued_ms = self.passed_ms = self.events = 0
        self.is_capturing = False

    def event(self, enable_timing):
        assert enable_timing and not self.is_capturing
        self.events += 1

        def query():
            assert not self.is_capturing
            return event.at <= self.passed_ms

        def elapsed_time(other):
            assert query() and other.query()
            return float(other.at - event.at)

        event = SimpleNamespace(query=query, elapsed_time=elapsed_time)
        event.record = lambda stream: stream == "of 1" and setattr(event, "at", self.queued_ms)
        return event


@pytest.fixture
def gpu(monkeypatch):
    torch, gpu = pytest.importorskip("torch"), Gpu()
    held = {"allocated_bytes": {"all": {"current": 5e9, "peak": 7e9}}}
    own = {
        "is_initialized": lambda: True,
        # The script has put its tensors on the second GPU, and left the first one current.
        "current_device": lambda: 0,
        "device_count": lambda: 2,
        "current_stream": lambda index: f"of {index}",
        "get_device_properties": lambda _: SimpleNamespace(name="NVIDIA H100 80GB HBM3", uuid="ab"),
        "memory_stats_as_nested_dict": lambda index: (
            held | {"reserved_bytes": {"all": {"current": 8e9 * index}}}
        ),
        "is_current_stream_capturing": lambda: gpu.is_capturing,
        "Event": gpu.event,
        "synchronize": pytest.fail,
    }
    for name, stand_in in own.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    return gpu


def test_gpu_time_is_read_late_sampled_and_kept_out_of_graphs(tmp_path, gpu, monkeypatch):
    now = [10**12]
    monkeypatch.setattr(_clock, "perf_counter_ns", lambda: now[0])
    with Monitor(tmp_path, framework="torch", captures=0, interval_seconds=0.02) as monitor:
        for step in range(30):
            for name, ms in (("forward", 30), ("backward", 70)):
                gpu.is_capturing = step == 10
                with monitor.phase(name):
                    gpu.queued_ms += ms
            now[0] += 100 * MS
            gpu.passed_ms = gpu.queued_ms - 250
            monitor.step()
        seen(tmp_path, lambda job: "no_clocks" in kinds_of(job.notes.formatted()))
    lines = map(json.loads, (tmp_path / "rank0.monitor.jsonl").read_text().splitlines())
    timed = {line["step"]: line["on_device"] for line in lines if "on_device" in line}
    assert list(timed) == [1, 4, 7, 13, 16, 19, 22, 25] and gpu.events < 2 * 30
    assert all(
        each == {"other": 0, "forward": 30 * MS, "backward": 70 * MS} for each in timed.values()
    )
    assert read_job(tmp_path).rows[0].device_phases == timed[1]


def test_clocks_throttling_memory_and_the_peak(tmp_path, gpu, monkeypatch):
    monkeypatch.delitem(sys.modules, "pynvml")
    real = pytest.importorskip("pynvml")
    nvml = mock.create_autospec(real)
    nvml.NVMLError = real.NVMLError
    nvml.nvmlDeviceGetClockInfo.return_value, nvml.nvmlDeviceGetMaxClockInfo.return_value = (
        900,
        1980,
    )
    nvml.nvmlDeviceGetTemperature.return_value = 88
    nvml.nvmlDeviceGetCurrentClocksEventReasons.return_value = (
        real.nvmlClocksEventReasonSwThermalSlowdown | real.nvmlClocksEventReasonGpuIdle
    )
    for missing in (nvml.nvmlDeviceGetTemperatureV, nvml.nvmlDeviceGetPowerUsage):
        missing.side_effect = real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    with Monitor(
        tmp_path, framework="torch", interval_seconds=0.02, flops_per_step=1e12
    ) as monitor:
        monitor.step()
        (row,) = seen(tmp_path, lambda job: job.rows[0].clock_mhz).rows
    nvml.nvmlDeviceGetHandleByUUID.assert_called_once_with("GPU-ab")
    assert (row.clock_mhz, row.throttled, row.device_memory_bytes) == (900, ["heat"], 5e9)
    # The dense peak on NVIDIA's sheet.
    assert row.tflops / row.flop_utilisation == pytest.approx(989.4, abs=0.5)
    found = metrics.snapshot()
    assert found["steplens_temperature_celsius"]["0", "1"] == 88
    assert "steplens_power_watts" not in found


@pytest.fixture
def jax_on_its_second_gpu(monkeypatch):
    """As after `jax.distributed.initialize(local_device_ids=[1])`. Gives NVML's stand-in."""
    device = SimpleNamespace(platform="gpu", local_hardware_id=1, device_kind="H100")
    device.client = SimpleNamespace(platform_version="cuda 12080")
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(local_devices=lambda: [device]))
    monkeypatch.setitem(sys.modules, "pynvml", nvml := mock.MagicMock())
    return nvml


def test_under_jax_cudas_driver_says_which_gpu_nvml_reads(jax_on_its_second_gpu, monkeypatch):
    def get_device(device, ordinal):
        device[0] = 10 + ordinal

    def get_uuid(uuid, device):
        uuid.raw = bytes([device.value, *range(15)])

    driver = SimpleNamespace(cuDeviceGet=get_device, cuDeviceGetUuid=get_uuid)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    assert "clock_hertz" in Sensors("jax").read()["1"]
    jax_on_its_second_gpu.nvmlDeviceGetHandleByUUID.assert_called_once_with(
        "GPU-0b000102-0304-0506-0708-090a0b0c0d0e"
    )


def test_under_jax_a_gpu_that_the_driver_does_not_know_has_no_clocks(
    jax_on_its_second_gpu, monkeypatch
):
    monkeypatch.setattr(ctypes, "CDLL", mock.Mock(side_effect=OSError))
    sensors = Sensors("jax")
    assert "1" not in sensors.read() and "driver" in sensors.clocks_error


class AmdSmiError(Exception):
    pass


def amdsmi(address, clock, power, temperatures, metrics):
    """The calls, fields and units of `amdsmi` 7.0. It fails for a sensor that a GPU lacks."""

    def of_gpu(answer):
        def call(handle, *arguments):
            assert handle == address
            try:
                return answer(*arguments)
            except LookupError:
                raise AmdSmiError from None

        return call

    return SimpleNamespace(
        AmdSmiException=AmdSmiError,
        AmdSmiClkType=SimpleNamespace(GFX="gfx"),
        AmdSmiTemperatureType=SimpleNamespace(HOTSPOT="hotspot", EDGE="edge"),
        AmdSmiTemperatureMetric=SimpleNamespace(CURRENT="now"),
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handle_from_bdf=lambda text: text,
        amdsmi_get_clock_info=of_gpu({"gfx": clock}.__getitem__),
        amdsmi_get_power_info=of_gpu(lambda: power),
        amdsmi_get_temp_metric=of_gpu(lambda sensor, _: temperatures[sensor]),
        amdsmi_get_gpu_metrics_info=of_gpu(lambda: metrics.pop(0)),
    )


@pytest.fixture
def rocm(gpu, monkeypatch):
    torch = sys.modules["torch"]
    place = {"pci_domain_id": 0, "pci_bus_id": 0xC5, "pci_device_id": 0}
    properties = SimpleNamespace(name="AMD Instinct MI300X", **place)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    return lambda module: monkeypatch.setitem(sys.modules, "amdsmi", module)


def test_an_mi300_is_throttled_by_the_limit_whose_counter_rises(rocm):
    def counters(cycles, power, heat):
        rest = {"prochot_residency_acc": 0, "hbm_thm_residency_acc": "N/A"}
        own = {"ppt_residency_acc": power, "socket_thm_residency_acc": heat}
        return {"accumulation_counter": cycles, **own, **rest}

    clock = {"clk": 1400, "max_clk": 2100}
    power = {"current_socket_power": 750, "average_socket_power": "N/A"}
    history = [counters(5000, 100, 4000), counters(6000, 700, 4010)]
    rocm(amdsmi("0000:c5:00.0", clock, power, {"hotspot": 81}, history))
    sensors = Sensors("torch")
    assert "heat" not in sensors.read()["1"]
    found = sensors.read()["1"]
    assert (found["clock_hertz"], found["max_clock_hertz"]) == (1.4e9, 2.1e9)
    assert (found["power_watts"], found["temperature_celsius"]) == (750, 81)
    assert (found["power_cap"], found["heat"], found["hardware"]) == (1, 0, 0)


def test_an_older_amd_gpu_and_library_leave_out_what_they_do_not_know(rocm):
    power = {"current_socket_power": 0xFFFF, "average_socket_power": 310}
    rocm(amdsmi("0000:c5:00.0", {"cur_clk": 1700, "max_clk": "N/A"}, power, {"edge": 60}, []))
    found = {name: n for name, n in Sensors("torch").read()["1"].items() if "memory" not in name}
    assert found == {"clock_hertz": 1.7e9, "power_watts": 310, "temperature_celsius": 60}


def test_without_amdsmi_memory_is_still_read(rocm):
    rocm(None)
    sensors = Sensors("torch")
    assert sensors.read()["1"]["memory_bytes"] == 5e9 and "amdsmi" in sensors.clocks_error


def test_under_jax_the_loaded_hip_runtime_says_which_gpu_amdsmi_reads(
    jax_on_its_second_gpu, monkeypatch, tmp_path
):
    def get_address(text, size, ordinal):
        text.value = f"0000:2{ordinal}:00.0".encode()

    sys.modules["jax"].local_devices()[0].client.platform_version = "rocm 60401"
    (library := tmp_path / "libamdhip64.so.6").write_bytes(b"x")
    runtimes = {str(library): SimpleNamespace(hipDeviceGetPCIBusId=get_address)}
    monkeypatch.setattr(ctypes, "CDLL", runtimes.get)
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi("0000:21:00.0", {"clk": 900}, {}, {}, []))
    with library.open("rb") as file, mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ):
        assert Sensors("jax").read()["1"] == {"clock_hertz": 9e8}
