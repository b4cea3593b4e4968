"""The names, and what each call does, are those of the vendors' API references."""

import pytest

from steplens.taxonomy.tags import Tag

NAMES = {
    Tag.KERNEL_LAUNCH: "cudaLaunchKernel_v7000 cudaLaunchKernelExC cuLaunchKernelEx "
    "cudaLaunchCooperativeKernel hipExtModuleLaunchKernel hipExtLaunchMultiKernelMultiDevice "
    "urEnqueueKernelLaunch zeCommandListAppendLaunchKernel musaLaunchKernel cnInvokeKernel",
    Tag.GRAPH_LAUNCH: "cudaGraphLaunch_v10000 cuGraphLaunch hipGraphLaunch",
    Tag.DEVICE_SYNC: "cudaDeviceSynchronize cuCtxSynchronize hipDeviceSynchronize",
    Tag.STREAM_SYNC: "cudaStreamSynchronize_ptsz cuStreamSynchronize urQueueFinish "
    "zeCommandListHostSynchronize",
    Tag.EVENT_SYNC: "cudaEventSynchronize hipEventSynchronize urEventWait zeEventHostSynchronize",
    Tag.COPY: "cudaMemcpyAsync cuMemcpyDtoH_v2 hipMemcpyWithStream urEnqueueUSMMemcpy MemcpyD2H",
    Tag.FREE: "cudaFree cuMemFree_v2 hipFree zeMemFree",
    Tag.HOST_FREE: "cudaFreeHost hipHostFree",
    Tag.QUERY: "cudaEventQuery cuStreamQuery hipEventQuery zeEventQueryStatus",
    None: "cudaLaunchHostFunc cudaStreamWaitEvent cudaFreeAsync cudaGraphAddMemcpyNode "
    "cudaGraphAddKernelNode urEnqueueEventsWait urCommandBufferAppendKernelLaunchExp "
    "FillPhiloxRandomKernelLaunch",
}


@pytest.mark.parametrize(
    ("name", "call"), [(name, call) for call, names in NAMES.items() for name in names.split()]
)
def test_each_call_is_of_one_kind(name, call):
    assert [tag for tag in NAMES if tag and tag.regex.search(name)] == ([call] if call else [])
