"""VisualDL's conventions: how it reads a request's parameters and rounds, and its tooltips."""

# ruff: noqa: RUF001

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from steplens.core.errors import SteplensError

Json: TypeAlias = dict[str, Any]
TimeUnit: TypeAlias = Callable[[float], float]
"""Called with a time in nanoseconds, it returns the time in one unit, to two decimals."""

NS_PER_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
TIME_COLUMNS = ("total_time", "avg_time", "max_time", "min_time")
STATS_COLUMNS = ("name", "calls", *TIME_COLUMNS, "ratio")
# What the browser sends for a choice that has not been made.
UNDEFINED = "undefined"


def percent(part: float, whole: float) -> float:
    return round(float(part) / float(whole) * 100, 2) if whole else 0.0


def kibibytes(size: float) -> float:
    return round(size / 1024, 2)


def device_columns(has_gpu: bool) -> list[str]:
    devices = ("cpu", "gpu") if has_gpu else ("cpu",)
    return [f"{device}_{column}" for device in devices for column in (*TIME_COLUMNS, "ratio")]


@dataclass(frozen=True)
class Query:
    """The parameters of a request, read as strictly and as leniently as VisualDL does."""

    params: Mapping[str, str]

    def text(self, name: str) -> str:
        return self.params.get(name, "")

    def required(self, name: str) -> str:
        if name not in self.params:
            raise SteplensError(f"the parameter {name} is missing; add it to the request")
        return self.params[name]

    def bound(self, name: str, default: float) -> float:
        try:
            return default if math.isnan(number := float(self.text(name))) else number
        except ValueError:
            return default

    @property
    def unit(self) -> TimeUnit:
        unit_ns = NS_PER_UNIT.get(self.text("time_unit"), 1)
        return lambda time_ns: round(float(time_ns) / unit_ns, 2)

    @property
    def topk(self) -> int | None:
        """How many rows to return, or None for all."""
        text = self.required("topk")
        try:
            return count if (count := int(text)) > 0 else None
        except ValueError:
            raise SteplensError(f"topk is {text!r}; pass a whole number, or 0 for all") from None

    @property
    def on_gpu(self) -> bool:
        return self.required("device_type").lower() != "cpu"

    @property
    def search(self) -> str:
        return self.text("search_name")


_ENGLISH = {
    "overview_environment": {
        "Process utilization": "CPU time of this process over the time recorded.",
        "System utilization": "The same for all processes. Only Paddle records these two.",
        "GPU utilization": "The share of step time in which a kernel ran.",
        "SM efficiency": "Kernel time over step time, with each kernel weighted by the share of "
        "multiprocessors that its blocks can fill.",
        "Occupancy": "The profiler's estimate for each kernel, weighted by duration.",
        "Tensor cores": "The share of kernel time in kernels whose names point to tensor cores.",
    },
    "overview_model_perspective": {
        "Stages": "A step is split into loading data, forward, backward and optimization. "
        "What remains is Other.",
        "CPU time": "How long the host was in the stage.",
        "GPU time": "How long at least one kernel launched from the stage was running.",
    },
    "overview_model_perspective_perstep": {
        "Bars": "One for each step, split by stage. A bar that stands out is a step to look at "
        "in the trace.",
    },
    "overview_event_type_perspective": {
        "Calls": "How many events of the type each stage has.",
        "Duration": "How long at least one of them was running, on any thread or stream.",
        "Ratio": "The stage's share of that type's time.",
    },
    "overview_event_type_model_perspective": {
        "Bars": "The time of each type of event within a stage; ProfileStep is their sum over "
        "the stages. Types lie inside one another, so they can add up to more than the stage.",
    },
    "distributed_histogram": {
        "Communication": "Time in communication calls or their kernels, waiting included.",
        "Computation": "Time in all other kernels, or in operators if there is no GPU.",
        "Overlap": "Time in both at once. It is part of each of the two.",
        "Others": "The rest of the step.",
    },
}
_CHINESE = {
    "overview_environment": {
        "进程利用率": "本进程占用的 CPU 时间与记录时长之比。",
        "系统利用率": "同上，但统计所有进程。只有 Paddle 会记录这两项。",
        "GPU 利用率": "有 Kernel 在运行的时间占 Step 时间的比例。",
        "SM 效率": "Kernel 时间与 Step 时间之比，每个 Kernel 按其线程块能填满的 SM 比例加权。",
        "占用率": "性能分析器对各 Kernel 的估计值，按耗时加权。",
        "Tensor Core": "从名称判断用到 Tensor Core 的 Kernel 在全部 Kernel 耗时中的占比。",
    },
    "overview_model_perspective": {
        "阶段": "一个 Step 分为数据加载、前向、反向和参数更新，剩余部分记为 Other。",
        "CPU 时间": "主机处于该阶段的时长。",
        "GPU 时间": "该阶段发起的 Kernel 中至少有一个在运行的时长。",
    },
    "overview_model_perspective_perstep": {
        "柱形": "每个 Step 一根，按阶段分段。明显偏高的 Step 值得到 Trace 中细看。",
    },
    "overview_event_type_perspective": {
        "次数": "各阶段中该类事件的个数。",
        "耗时": "任一线程或流上至少有一个该类事件在运行的时长。",
        "占比": "该阶段在这类事件总耗时中所占的比例。",
    },
    "overview_event_type_model_perspective": {
        "柱形": "一个阶段内各类事件的耗时，ProfileStep 为各阶段之和。"
        "各类事件相互嵌套，相加可能超过阶段本身的时长。",
    },
    "distributed_histogram": {
        "Communication": "通信调用及其 Kernel 所用的时间，含等待。",
        "Computation": "其余 Kernel 所用的时间；没有 GPU 时为算子所用的时间。",
        "Overlap": "通信与计算同时进行的时间，已分别计入以上两项。",
        "Others": "Step 中剩余的时间。",
    },
}


def descriptions(language: str | None) -> dict[str, str]:
    is_chinese = language is None or language.lower() in ("zh", UNDEFINED)
    return {
        panel: "".join(f"<p><b>{term}</b><br>{meaning}</p>" for term, meaning in terms.items())
        for panel, terms in (_CHINESE if is_chinese else _ENGLISH).items()
    }
