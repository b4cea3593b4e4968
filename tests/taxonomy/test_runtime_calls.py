"""The names, and what each call does, are those of the vendors' API references."""

import pytest

from steplens.taxonomy.calls import Call, call_pattern

NAMES = {
    Call.KERNEL_LAUNCH: "cudaLaunchKernel_v7000 cudaLaunchKernelExC cuLaunchKernelEx "
    "cudaLaunchCooperativeKernel hipExtModuleLaunchKernel hipExtLaunchMultiKernelMultiDevice "
    "urEnqueueKernelLaunch zeCommandListAppendLaunchKernel musaLaunchKernel cnInvokeKernel",
    Call.GRAPH_LAUNCH: "cudaGraphLaunch_v10000 cuGraphLaunch hipGraphLaunch",
    Call.DEVICE_SYNC: "cudaDeviceSynchronize cuCtxSynchronize hipDeviceSynchronize",
    Call.STREAM_SYNC: "cudaStreamSynchronize_ptsz cuStreamSynchronize urQueueFinish "
    "zeCommandListHostSynchronize",
    Call.EVENT_SYNC: "cudaEventSynchronize hipEventSynchronize urEventWait zeEventHostSynchronize",
    Call.COPY: "cudaMemcpyAsync cuMemcpyDtoH_v2 hipMemcpyWithStream urEnqueueUSMMemcpy MemcpyD2H",
    Call.FREE: "cudaFree cuMemFree_v2 hipFree zeMemFree",
    Call.HOST_FREE: "cudaFreeHost hipHostFree",
    Call.QUERY: "cudaEventQuery cuStreamQuery hipEventQuery zeEventQueryStatus",
    None: "cudaLaunchHostFunc cudaStreamWaitEvent cudaFreeAsync cudaGraphAddMemcpyNode "
    "cudaGraphAddKernelNode urEnqueueEventsWait urCommandBufferAppendKernelLaunchExp "
    "FillPhiloxRandomKernelLaunch",
}


@pytest.mark.parametrize(
    ("name", "call"), [(name, call) for call, names in NAMES.items() for name in names.split()]
)
def test_each_call_is_of_one_kind(name, call):
    assert [each for each in Call if call_pattern(each).search(name)] == ([call] if call else [])
