"""The framework, engine and device of a capture, and the words and advice that fit them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.store.capture import Tables
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST, SERVING_KINDS, TRAIN
from steplens.taxonomy.platforms import (
    SERVING_ENGINES,
    Engine,
    Framework,
    Vendor,
    device_noun,
    engine_of,
    framework_of,
    is_rocm_format,
    vendor_of,
)

ProfilerOption = Literal[
    "shapes", "stacks", "memory", "ops", "kernels", "graph_capture", "hlo", "regions"
]
"""What a trace may lack. `regions` are ranges that the user names."""

_VLLM = "start vLLM with --profiler-config."
_SGLANG = "post to SGLang's /start_profile with "
_RECORD_FUNCTION = "mark them with torch.profiler.record_function"
_XPLANE = "pass the .xplane.pb and not its JSON"
_JAX_HLO = f"{_XPLANE}, recorded with ProfileOptions.enable_hlo_proto on"
# For each source of traces, how to record what one lacks. An engine falls back on its profiler.
_HINTS: dict[str, dict[ProfilerOption, str]] = {
    "torch.profiler": {
        "shapes": "record with --shapes (record_shapes=True)",
        "stacks": "record with --stacks (with_stack=True)",
        "memory": "record with --memory (profile_memory=True)",
        "ops": "record with ProfilerActivity.CPU too",
        "kernels": "record with the device's activity, such as ProfilerActivity.{activity}, to "
        "see a GPU's",
        "graph_capture": "profile the graph's capture too, with record_shapes=True, and put that "
        "trace beside this one",
        "regions": _RECORD_FUNCTION,
    },
    Engine.VLLM: {
        "shapes": f"{_VLLM}torch_profiler_record_shapes=true",
        "stacks": f"{_VLLM}torch_profiler_with_stack=true",
        "memory": f"{_VLLM}torch_profiler_with_memory=true",
        "graph_capture": f"{_VLLM}capture_torch_profiler=true, and keep capture_traces beside "
        "the trace",
    },
    Engine.SGLANG: {
        "shapes": f'{_SGLANG}"record_shapes": true',
        "stacks": f'{_SGLANG}"with_stack": true',
        "memory": f'{_SGLANG}"MEM" among the activities',
        "ops": f'{_SGLANG}"CPU" among the activities',
        "kernels": f'{_SGLANG}"GPU" among the activities',
        "graph_capture": "start SGLang with --enable-profile-cuda-graph and "
        "SGLANG_GRAPH_BATCH_CAPTURE=1, and keep graph_capture_profile beside the trace",
    },
    # Its own profiler has no options, and never sees a graph's capture.
    Engine.TENSORRT_LLM: {
        "shapes": "record with TLLM_TORCH_PROFILE_TRACE and TLLM_PROFILE_START_STOP set",
        "stacks": "",
        "memory": "",
        "graph_capture": "record once with cuda_graph_config: null",
    },
    Engine.MEGATRON: {
        "shapes": "pass Megatron --use-pytorch-profiler --pytorch-profiler-collect-shapes",
        "stacks": "pass Megatron --use-pytorch-profiler --pytorch-profiler-collect-callstack",
        "memory": "pass Megatron --record-memory-history",
        "graph_capture": "record once with --cuda-graph-impl none",
    },
    "torch_npu": {
        "shapes": "pass torch_npu.profiler.profile record_shapes=True",
        "stacks": "pass torch_npu.profiler.profile with_stack=True",
        "ops": "record with torch_npu.profiler.ProfilerActivity.CPU too",
        "kernels": "record with torch_npu.profiler.ProfilerActivity.NPU",
        "regions": _RECORD_FUNCTION,
    },
    "emit_nvtx": {
        "shapes": "run the job under torch.autograd.profiler.emit_nvtx(record_shapes=True)",
        "ops": "run the job under torch.autograd.profiler.emit_nvtx()",
        "regions": "mark them with torch.cuda.nvtx.range",
    },
    "nsight": {"regions": "mark them with NVTX ranges"},
    "rocprof": {"regions": "mark them with ROCTx ranges"},
    Framework.JAX: {
        "shapes": _JAX_HLO,
        "hlo": _JAX_HLO,
        "stacks": "record with --stacks (ProfileOptions.python_tracer_level = 1)",
        "regions": "mark them with jax.profiler.TraceAnnotation, or inside jit with "
        "jax.named_scope, which modules shows",
    },
    Framework.TENSORFLOW: {
        "hlo": _XPLANE,
        "stacks": "record with ProfilerOptions(python_tracer_level=1)",
        "regions": "mark them with tf.profiler.experimental.Trace",
    },
    Framework.PADDLE: {
        "shapes": "pass the Profiler record_shapes=True",
        "memory": "pass the Profiler profile_memory=True",
        "regions": "mark them with paddle.profiler.RecordEvent",
    },
}


@dataclass(frozen=True)
class Platform:
    """What ran a capture, on whose device, and what recorded it."""

    framework: Framework
    vendor: Vendor
    device: str
    """What to call the device: `GPU`, `TPU`, `CPU` and so on."""
    engine: Engine | None = None
    """The server or trainer, if the trace shows it."""
    is_serving: bool = False
    """Its steps are prefills and decodes, or a serving engine runs them."""
    is_training: bool = False
    format: str = ""

    @classmethod
    def of(cls, format_: str, tables: Tables) -> Self:
        names = tables.events.name.values
        is_training = bool(tables.steps.kind.is_in(TRAIN).any())
        engine = engine_of(names, is_training)
        serves = engine in SERVING_ENGINES or tables.steps.kind.is_in(*SERVING_KINDS).any()
        vendor = Vendor.UNKNOWN
        device = "CPU"
        if tables.devices.device[0] != HOST:
            is_amd = is_rocm_format(format_)
            vendor = Vendor.AMD if is_amd else vendor_of(tables.devices.name[0], names)
            device = device_noun(tables.devices.name[0])
        framework = framework_of(format_, names)
        is_serving = bool(serves and not is_training)
        return cls(framework, vendor, device, engine, is_serving, is_training, format_)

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

    def choose(self, texts: Mapping[str, str]) -> str:
        """The text that fits best, of some that are keyed by where they apply.

        The keys, most specific first, are `tpu`, an `Engine`, a `Vendor`, `serving`, `inference`
        (a job that is known not to train), a `Framework` and `any`, which must be there.
        """
        # Only PyTorch's traces show every backward pass, and so that a job has none.
        is_forward_only = self.framework == Framework.PYTORCH and not self.is_training
        applies = {
            "tpu": self.device == "TPU",
            self.engine or "": True,
            self.vendor.value: True,
            "serving": self.is_serving,
            "inference": self.is_serving or is_forward_only,
            self.framework: True,
            "any": True,
        }
        return next(texts[key] for key, does in applies.items() if does and key in texts)

    def advice(self, general: str, **specific: str) -> str:
        """`choose` among a general text and some others, given as in `pytorch=...`."""
        return self.choose({"any": general, **specific})

    def recording_hint(self, option: ProfilerOption) -> str:
        """The last clause of a note, on how to record what the trace lacks. Empty if none does."""
        sources: list[str] = [self.framework]
        if self.framework == Framework.PYTORCH and self.vendor == Vendor.HUAWEI:
            sources = ["torch_npu"]
        elif self.format == "pytorch":
            sources = [self.engine or "", "torch.profiler"]
        elif self.format == "nsight" or is_rocm_format(self.format):
            sources = ["emit_nvtx"] if self.framework == Framework.PYTORCH else []
            sources.append("nsight" if self.format == "nsight" else "rocprof")
            if self.engine == Engine.TENSORRT_LLM:
                sources.insert(0, self.engine)
        hints = (_HINTS.get(source, {}) for source in sources)
        hint = next((each[option] for each in hints if option in each), "")
        activity = "XPU" if self.vendor == Vendor.INTEL else "CUDA"
        return hint and "; " + hint.replace("{activity}", activity)


def device_title(tables: Tables, device: str | None) -> str:
    """A device's name for a label, as in `GPU 0` or `TPU 3`."""
    return "CPU" if device == HOST else f"{device_noun(tables.devices.name[0])} {device}"


def platform_of(dataset: Dataset) -> Platform:
    """The platform of a run, by its first capture."""
    return replace(dataset, parts=dataset.parts[:1]).map(_platform_of_part)[0]


def _platform_of_part(part: Part) -> Platform:
    return Platform.of(part.info.format, part.stored.load())


def recording_hint(option: ProfilerOption, dataset: Dataset) -> str:
    """`Platform.recording_hint` for a run. It loads a capture, so call it only for a note."""
    return platform_of(dataset).recording_hint(option)
