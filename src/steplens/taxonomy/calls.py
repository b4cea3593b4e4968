"""What a call into a device's runtime or driver does.

The table covers CUDA's runtime and driver, HIP, the ports that copy their names (MUSA, MACA),
Intel's Unified Runtime, Level Zero and OpenCL, and the runtimes of Ascend and Cambricon.
"""

import re
from enum import Enum, auto


class Call(Enum):
    KERNEL_LAUNCH = auto()
    GRAPH_LAUNCH = auto()
    DEVICE_SYNC = auto()
    STREAM_SYNC = auto()
    EVENT_SYNC = auto()
    COPY = auto()
    """It blocks for pageable memory and in its synchronous forms, so it may or may not wait."""
    FREE = auto()
    """Of device memory, outside any stream's order: it waits for the whole device."""
    HOST_FREE = auto()
    QUERY = auto()
    """It asks whether work is done and returns at once. A loop of them is a wait."""


# Each matches from the start of a name, which may go on with a suffix such as `_v7000` or `_ptsz`.
# `[a-z]+` is the library's prefix.
CALLS: dict[Call, tuple[str, ...]] = {
    Call.KERNEL_LAUNCH: (
        r"_*[a-z]+(Ext|Hcc|Drv)?(Module)?Launch(Cooperative|Multi)?Kernel",
        r"cudaLaunch(_|$)",
        r"(ur|pi|piext)Enqueue(Cooperative)?KernelLaunch",
        r"zeCommandListAppendLaunch(Cooperative)?Kernel",
        r"clEnqueueNDRangeKernel",
        r"cn(rt)?InvokeKernel",
    ),
    Call.GRAPH_LAUNCH: (
        r"[a-z]+GraphLaunch",
        r"ur(EnqueueCommandBuffer|CommandBufferEnqueue|EnqueueGraph)",
    ),
    Call.DEVICE_SYNC: (
        r"[a-z]+(Device|Ctx|Thread)Synchronize",
        r"aclrtSynchronizeDevice",
        r"cnrtSyncDevice|cnCtxSync",
    ),
    Call.STREAM_SYNC: (
        r"[a-z]+StreamSynchronize",
        r"(ur|pi)QueueFinish|clFinish",
        r"zeCommand(Queue|ListHost)Synchronize",
        r"aclrtSynchronizeStream",
        r"cn(rt)?QueueSync",
    ),
    Call.EVENT_SYNC: (
        r"[a-z]+EventSynchronize",
        r"urEventWait|piEventsWait|clWaitForEvents",
        r"ze(Event|Fence)HostSynchronize",
        r"aclrtSynchronizeEvent",
        r"cn(rt)?WaitNotifier",
    ),
    Call.COPY: (
        r"[a-z]*(Drv)?Memcpy",
        r"(ur|pi)Enqueue(USMMemcpy|MemBuffer(Read|Write))|piextUSMEnqueueMemcpy",
        r"zeCommandListAppendMemoryCopy",
        r"clEnqueue(Read|Write)Buffer",
    ),
    Call.FREE: (
        r"(cuda|hip|musa|mc|cuMem|muMem)Free(?!Async|Host)",
        r"urUSMFree|zeMemFree",
    ),
    Call.HOST_FREE: (r"(cuda|hip|musa|mc|cuMem|muMem)FreeHost", r"hipHostFree"),
    Call.QUERY: (
        r"[a-z]+(Event|Stream)Query",
        r"ze(Event|Fence)QueryStatus|(ur|pi)EventGetInfo",
        r"aclrtQueryEvent",
        r"cn(rt)?(QueryNotifier|QueryQueue|QueueQuery)",
    ),
}

LAUNCHES = (Call.KERNEL_LAUNCH, Call.GRAPH_LAUNCH)
SYNCS = (Call.DEVICE_SYNC, Call.STREAM_SYNC, Call.EVENT_SYNC)
BLOCKING = (*SYNCS, Call.COPY, Call.FREE, Call.HOST_FREE)


def call_pattern(*calls: Call) -> re.Pattern[str]:
    """A pattern for the names of these calls. It is anchored, so `search` and `match` agree."""
    return re.compile("^(?:" + "|".join(name for call in calls for name in CALLS[call]) + ")")
