"""The commands about devices. Importing this loads nothing heavy."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from steplens.api.declaration import About, Answer, tool
from steplens.core.notes import Note
from steplens.core.progress import Progress


@tool("devices", default_top=0)
def devices(
    progress: Progress,
    cluster: Annotated[
        str | None, About("Only this name or spec file, as it is understood.", positional=True)
    ] = None,
) -> Answer:
    """This machine's devices, and those that steplens knows, with peaks, memory and links."""
    from steplens.devices.catalogue import catalogue
    from steplens.devices.hardware import Hardware
    from steplens.devices.machine import local_devices
    from steplens.views.devices import device_row, devices_view, machine_row

    chosen = catalogue() if cluster is None else [cluster]
    rows = [device_row(Hardware.of(each)) for each in chosen]
    here = list(map(machine_row, local_devices()))
    note = Note("data_sheet", "peaks are dense, and links one-way for each device", level="info")
    view = partial(devices_view, rows, here if cluster is None else [])
    return Answer(list(rows[0]), lambda: rows, view, (note,), extra={"machine": here})


@tool("calibrate", default_top=0)
def calibrate(
    progress: Progress,
    output: Annotated[Path, About("The spec file. Default: machine.toml.", short="-o")] = Path(
        "machine.toml"
    ),
    device: Annotated[
        Literal["cpu", "gpu"] | None, About("Default: the GPU, if there is one.")
    ] = None,
    rounds: Annotated[int, About("The best of them counts. Default: 3.", metavar="N")] = 3,
    quick: Annotated[bool, About("One size of each kernel: fast, and rough.")] = False,
    overwrite: Annotated[bool, About("Replace an earlier calibration.")] = False,
) -> Answer:
    """Measure this machine's kernels into a spec file, for Cluster, --on and --device."""
    from steplens.cluster._calibration import measure_device
    from steplens.devices.hardware import Hardware
    from steplens.devices.writing import as_toml, is_calibration
    from steplens.fs.output import Output
    from steplens.views.devices import device_row, devices_view

    output = output.expanduser()
    target = Output(output, "a calibration", is_calibration, overwrite)
    target.check()
    sheet = measure_device(device, rounds, quick, progress)
    target.write(as_toml(sheet).encode())
    assert sheet.measured
    rows, threads = [device_row(Hardware.of(sheet))], sheet.measured.threads
    samples = sum(len(curve.samples) for curve in sheet.measured.curves)
    told = f"wrote {samples:,} timings to {output}; they hold for {sheet.measured.software}"
    note = Note("calibrated", f"{told} with {threads} thread{'s' * (threads > 1)}", level="info")
    extra = {"output": str(output), "samples": samples}
    return Answer(
        list(rows[0]), lambda: rows, partial(devices_view, rows, []), (note,), extra=extra
    )
