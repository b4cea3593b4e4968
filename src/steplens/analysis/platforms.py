"""The framework and the device of a capture, and the words and advice that fit them."""

from dataclasses import dataclass
from typing import Literal, Self

from steplens.store.capture import Tables
from steplens.store.dataset import Dataset
from steplens.store.schema import HOST
from steplens.taxonomy.platforms import Framework, Vendor, device_noun, framework_of, vendor_of

_PROFILER_OPTIONS = {
    "shapes": "--shapes (record_shapes=True)",
    "stacks": "--stacks (with_stack=True)",
    "memory": "--memory (profile_memory=True)",
    "ops": "ProfilerActivity.CPU too",
    "kernels": "the device's activity, such as ProfilerActivity.CUDA, to see a GPU's",
}
ProfilerOption = Literal["shapes", "stacks", "memory", "ops", "kernels"]


@dataclass(frozen=True)
class Platform:
    """The framework and the vendor of a capture."""

    framework: Framework
    vendor: Vendor
    device: str
    """What to call the device: `GPU`, `TPU`, `CPU` and so on."""

    @classmethod
    def of(cls, format_: str, tables: Tables) -> Self:
        names = tables.events.name.values
        framework = framework_of(format_, names)
        if tables.devices.device[0] == HOST:
            return cls(framework, Vendor.UNKNOWN, "CPU")
        product = tables.devices.name[0]
        return cls(framework, vendor_of(product, names), device_noun(product))

    @property
    def has_cuda_api(self) -> bool:
        """Whether `torch.cuda` and NCCL's settings apply. On ROCm they keep their names."""
        return self.vendor in (Vendor.NVIDIA, Vendor.AMD)

    @property
    def graphs(self) -> str:
        return {Vendor.NVIDIA: "CUDA graphs", Vendor.AMD: "HIP graphs"}.get(self.vendor, "graphs")

    @property
    def matrix_units(self) -> str:
        names = {Vendor.NVIDIA: "tensor cores", Vendor.AMD: "matrix cores"}
        return names.get(self.vendor, "matrix units")

    def advice(self, general: str, **by_framework: str) -> str:
        """The text given for this framework, as in `pytorch=...`, or else the general one."""
        return by_framework.get(self.framework.value, general)


def device_title(tables: Tables, device: str | None) -> str:
    """A device's name for a label, as in `GPU 0` or `TPU 3`."""
    return "CPU" if device == HOST else f"{device_noun(tables.devices.name[0])} {device}"


def recording_hint(option: ProfilerOption, dataset: Dataset) -> str:
    """The last clause of a note, on how to record what a trace lacks. Only PyTorch has options."""
    is_pytorch = any(part.info.format == "pytorch" for part in dataset.parts)
    return f"; record with {_PROFILER_OPTIONS[option]}" if is_pytorch else ""
