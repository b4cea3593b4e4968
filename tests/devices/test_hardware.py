import csv
import json
from pathlib import Path

import msgspec
import pytest
import tomllib

from steplens.cluster import Hardware
from steplens.devices import hardware
from steplens.devices.hardware import recognise_device, usable_bytes
from steplens.devices.recognition import stand_in_device

SPEC = 'device = "h200"\nnodes = 4\nper_node = 4\nnetwork_gb_s = 12.5\nprice_per_hour = 3\n'
SHEET = 'name = "X"\nbf16_tflops = 100\nbandwidth_gb_s = 1000\n'


def test_a_name_gives_the_usual_node():
    hardware = Hardware.of("64xH100")
    assert (hardware.device.name, hardware.device.memory_gib) == ("H100-SXM", 80)
    assert (hardware.count, hardware.per_node, hardware.link_gb_s) == (64, 8, 450)
    assert (Hardware.of("a100").count, Hardware.of("a100").device.name) == (None, "A100-SXM-80GB")


def test_each_v100_has_the_memory_in_its_name():
    assert [recognise_device(f"Tesla V100-SXM2-{n}GB").memory_gib for n in (16, 32)] == [16, 32]
    assert Hardware.of("8xv100").device.name == "V100-SXM-32GB"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_keyword_overrides_a_spec_which_overrides_the_device(tmp_path, encoding):
    (tmp_path / "c.toml").write_text(SPEC, encoding, newline="\r\n")
    found = Hardware.of(tmp_path / "c.toml", price_per_hour=2)
    assert (found.count, found.link_gb_s, found.network_gb_s) == (16, 450, 12.5)
    assert found.price_per_hour == 2


def test_a_device_may_be_a_file_or_a_table(tmp_path):
    (tmp_path / "d.toml").write_text(SHEET)
    (tmp_path / "c.toml").write_text(f"nodes = 2\n[device]\n{SHEET}")
    assert Hardware.of(f"16x{tmp_path / 'd.toml'}") == Hardware.of(tmp_path / "c.toml")


@pytest.mark.parametrize(("ranks", "stride"), [(8, 1), (9, 1), (4, 2), (8, 2), (4, 8), (3, 32)])
def test_nodes_of_a_group_equal_a_count_of_them(ranks, stride):
    nodes = {rank * stride // 8 for rank in range(ranks)}
    assert Hardware.of("h100").nodes_of(ranks, stride) == len(nodes)


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ('device = "h1000"', "`device`"),
        ('device = "h100"\nnodes = 0', "nodes"),
        ('device = "h100"\nnetwork = 3', "network"),
        ('device = "h100"\nlink = "string"', "link"),
        ('device = "h100"\nlink_gb_s = nan', "link_gb_s"),
        ('device = "h100"\nversion = 2', "version"),
        ('[device]\nname = "X"', "bandwidth_gb_s"),
        ("nodes = 4", "`device`"),
    ],
)
def test_a_bad_spec_names_the_field(tmp_path, cli, spec, named):
    (tmp_path / "c.toml").write_text(spec)
    refusal = cli("devices", tmp_path / "c.toml").refusal
    assert "c.toml" in refusal and named in refusal


def test_devices_lists_dense_peaks(cli):
    rows = {row["name"]: row for row in cli("devices", "--json").json["rows"]}
    assert rows["H100-SXM"]["bf16_tflops"] == rows["H200-SXM"]["bf16_tflops"] == 989
    assert rows["A100-SXM-80GB"]["fp8_tflops"] is rows["MI100"]["per_node"] is None
    assert "H200-SXM" in cli("devices", "8xh200").out
    assert "no devices" in cli("devices", "0xh100").refusal
    assert "H100-SXM" in cli("devices", "8xh1000").refusal


def test_the_catalogue_has_the_published_sheets(shared):
    with (shared / "measured" / "devices-more.csv").open() as file:
        for sheet in csv.DictReader(file):
            device = Hardware.of(sheet["device"]).device
            assert device.name.replace("-", "") == sheet["device"].replace("-", "")
            assert float(sheet["bf16_tflops"] or device.bf16_tflops) == device.bf16_tflops
            assert float(sheet["mem_bw_gb_s"] or device.bandwidth_gb_s) == device.bandwidth_gb_s


def test_usable_memory_is_below_what_the_driver_reports():
    assert 43.5 < usable_bytes(Hardware.of("l40s").device) / 2**30 < 44.4


@pytest.mark.parametrize(
    ("name", "multiprocessors", "eighths", "whole"),
    [
        # The counts are those that nvidia-smi lists for these profiles.
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 14, 1, "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 42, 4, "a100"),
        ("NVIDIA H100 80GB HBM3 MIG 2g.20gb", 32, 2, "h100"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.20gb", 16, 2, "h100"),
    ],
)
def test_a_mig_slice_is_a_part_of_its_gpu(name, multiprocessors, eighths, whole):
    part = recognise_device(name)
    card = Hardware.of(whole).device
    assert part == Hardware.of(f"{whole}:{name.split()[-1]}").device == recognise_device(part.name)
    assert part.bandwidth_gb_s == card.bandwidth_gb_s * eighths / 8
    assert usable_bytes(part) < usable_bytes(card) * eighths / 8
    share = multiprocessors / card.multiprocessors
    assert part.bf16_tflops == pytest.approx(card.bf16_tflops * share, abs=0.01)


@pytest.mark.parametrize("name", ["l4:1g.6gb", "h100:5g.40gb", "a100:1g.80gb"])
def test_a_slice_that_a_card_lacks_is_refused(cli, name):
    assert "has no MIG slice" in cli("devices", name).refusal


@pytest.mark.parametrize(
    ("name", "capability", "multiprocessors", "gib", "tflops", "gb_s"),
    [
        # NVIDIA's figures, with fp32 accumulation.
        ("NVIDIA GeForce RTX 3080", (8, 6), 68, 9.8, 59.5, 760),
        ("NVIDIA GeForce RTX 4080", (8, 9), 76, 15.7, 97.5, 717),
        ("NVIDIA RTX 6000 Ada Generation", (8, 9), 142, 47.5, 364, 960),
        ("NVIDIA A30", (8, 0), 56, 23.5, 165, 933),
    ],
)
def test_a_stand_in_is_near_the_real_sheet(name, capability, multiprocessors, gib, tflops, gb_s):
    properties = dict(zip(("computeMajor", "computeMinor"), capability, strict=True))
    properties |= {"numSms": multiprocessors, "totalGlobalMem": gib * 2**30}
    guess, _ = stand_in_device(name, json.dumps(properties))
    assert (guess.bf16_tflops, guess.bandwidth_gb_s) == pytest.approx((tflops, gb_s), rel=0.2)
    assert stand_in_device(name, json.dumps(properties | {"computeMajor": 99})) is None


def test_the_quick_reading_of_the_catalogue_agrees_with_tomllib():
    text = Path(hardware.__file__).with_name("catalogue.toml").read_text()
    expected = msgspec.convert(tomllib.loads(text)["device"], list[hardware.Device])
    assert hardware._read_plain_entries(text) == expected
