"""The registry of readers, and the builder that they fill."""

import numpy as np
import pytest

import steplens
from steplens.readers import registry
from steplens.readers.builder.arguments import Arg
from steplens.readers.builder.capture import (
    CATEGORIES,
    CaptureBuilder,
    EventType,
    TrackId,
    sparse_values,
)
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.readers.reader import Encoding, Reader
from steplens.store.schema import Kind

HOST = TrackId(10, "main")


@pytest.fixture
def open_built(monkeypatch, open_bytes):
    """Registers a reader that returns this capture, and opens a file of its format."""

    def open_(capture, data=b"toy"):
        reader = Reader("toy", lambda head, _: head == b"toy", lambda _: [capture], Encoding.TEXT)
        monkeypatch.setattr(registry, "READERS", [*registry.READERS, reader])
        return open_bytes(data)

    return open_


def one_step():
    builder = CaptureBuilder("toy")
    launch = EventType(Kind.RUNTIME, "cudaLaunchKernel", {Arg.CORRELATION: 7})
    on_host = [(0, 100, EventType(Kind.STEP, "step 3")), (10, 20, EventType(Kind.OP, "add"))]
    builder.add_events(HOST, [*on_host, (15, 5, launch)])
    builder.add_columns(
        TrackId(0, 1),
        start=np.array([40]),
        duration=np.array([30]),
        types=[EventType(Kind.KERNEL, "add_kernel")],
        type_index=np.array([0]),
        values=sparse_values({Arg.CORRELATION: np.array([7])}),
    )
    metadata = CaptureMetadata(
        rank=2,
        settings={"host_name": "node", "token": "secret"},
        accelerators=[DeviceProperties(0, "Toy 1")],
    )
    return builder.finish(metadata)


@pytest.mark.parametrize("data", [b"toy", "toy".encode("utf-16")])
def test_a_registered_reader_gets_steps_launches_and_devices(open_built, data):
    run = open_built(one_step(), data)
    assert run.steps()["rank", "step", "duration_ns", "compute_ns"].rows() == [(2, 3, 100, 30)]
    assert run.ops()["name", "device_ns"].rows() == [("add", 30)]
    assert run.table("devices")["device", "name"].rows() == [("0", "Toy 1")]


def test_only_known_settings_are_kept():
    assert one_step().metadata.settings == {"host_name": "node"}


def test_every_kind_is_stored_as_stated_and_survives_an_export(open_built, tmp_path):
    kinds = [*CATEGORIES, Kind.SPAN, Kind.INSTANT]
    types = [
        EventType.allocation({}) if kind == Kind.ALLOCATION else EventType(kind, "event")
        for kind in kinds
    ]
    builder = CaptureBuilder("toy")
    builder.add_events(HOST, [(10 * at, 5, each) for at, each in enumerate(types, 1)])
    run = open_built(builder.finish())
    for each in (run, steplens.open(run.export(tmp_path / "export.json"))):
        stored = each.table("events").sort("start_ns")["kind"].to_list()
        assert stored == [kind.name.lower() for kind in kinds]


def test_a_category_that_would_be_read_back_as_another_kind_is_refused():
    builder = CaptureBuilder("toy")
    builder.add_events(HOST, [(0, 1, EventType(Kind.OP, "add", category="kernel"))])
    with pytest.raises(ValueError, match="read back"):
        builder.finish()
