"""The names are those in each library's source, and so is what the kernel does."""

import time

import pytest

import steplens
from steplens.taxonomy.communication import hlo_communication, kernel_communication
from tests.traces import US, kernel, launch, step, write

COMMUNICATING = {
    "all_reduce": [
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "ncclAllReduceRingLLKernel_sum_f32(ncclColl)",
        "ncclSymkDevKernel_AllReduce_RSxLDMC_AGxSTMC_sum_bf16(ncclSymkDevWorkArgs4K)",
        "_Z39ncclDevKernel_AllReduce_Sum_f32_RING_LL24ncclDevKernelArgsStorageILm4096EE",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "_ZN5aiter33reduce_scatter_cross_device_storeIDF16bLi8EEEvPNS_8RankDataE",
        "void aiter::allReduceQuantFp8<half, 2>(aiter::RankData*) [clone .kd]",
        "void quickreduce::allreduce_prototype_twoshot<AllReduceTwoshot<half>, half>(half*)",
        "void flashinfer::trtllm_mnnvl_allreduce::twoshotAllreduceKernel<8, half>(half*)",
        "void tensorrt_llm::kernels::ar_fusion::allreduce_fusion_kernel_oneshot_lamport<1>()",
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)",
        "void mscclpp::collective::allreduceNvlsPacket<float>(float*)",
        "Allreduce_small_kernel_scalar<sycl::_V1::half, 4>",
        "oneccl_allreduce_pcie<float>",
        "hcom_allReduce__503_0_1",
        "void rdxn_on_stream_kernel<float, (rdxn_ops)0>(int)",
        "void userbuffers_fp16_sum_inplace_gpu_rw<8>(int)",
    ],
    "reduce_scatter": [
        "void userbuffers_fp16_sum_inplace_gpu_rr_rs_oop<8>(int)",
        "ReduceScatterMediumKernel_reduce_read_write<float>",
        "_multimem_reduce_scatter_kernel",
    ],
    "all_gather": [
        "void userbuffers_fp16_sum_inplace_gpu_mc_ag<8>(int)",
        "void aiter::allgather_vec<half, 8>(aiter::RankData*)",
        "void fcollect_on_stream_kernel<float>(int)",
    ],
    "all_to_all": [
        "void mori::moe::EpDispatchIntraNodeKernel<hip_bfloat16>(mori::moe::Args<hip_bfloat16>)",
        "EpCombineInterNodeV1Kernel_bf16",
        "void deep_ep::internode_ll::dispatch<true, false, 7168>(void*)",
        "_ZN7deep_ep9intranode7combineI13__nv_bfloat16Li8EEEvPT_",
        "void deep_ep::elastic::hybrid_dispatch_impl<8>(void*)",
        "void hybrid_ep::combine_kernel<hybrid_ep::warp_group<4, 0>>(combine_kernel_param_t)",
        "notify_dispatch",
        "void (anonymous namespace)::dispatchKernel<10u, true, true>(int*)",
        "_ZN12_GLOBAL__N_113combineKernelIffLm32EEEvPT_",
        "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int const*)",
        "void tensorrt_llm::kernels::moeAllToAllKernel<1, false>(Params)",
        "void stream_executor::gpu::RaggedAllToAllKernelImpl<8l>(void*)",
        "c10d::nvshmem_extension::allToAllV(void*)",
    ],
    "send_recv": ["kuserbuffers_pushsendrecv(int*)", "ncclDevKernel_SendRecv(ncclDevComm*)"],
    "barrier": ["void hybrid_ep::device_sync_kernel(unsigned int*)"],
    None: [
        "ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>)",
        "void rccl_main_kernel<1>(ncclDevComm*)",
        "mscclKernel_Sum_hip_bfloat16_Simple_false(ncclDevComm*)",
        "void mscclpp::executionKernel<half>(int)",
        "nvshmemi_proxy_rma_entrypoint(void*)",
    ],
}
COMPUTING = [
    "void at::native::reduce_kernel<512, 1>(at::native::ReduceOp<float>)",
    "void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)",
    "void oneRankReduce<FuncPreMulSum<float>>(void*)",
    "void apply<FuncClip>(float*)",
    "void pack_rows<float>(ncclDevComm*, float*)",
    "_Z9pack_rows11ncclDevComm",
    "triton_poi_fused_all_reduce_wait_tensor_3",
    "input_reduce_scatter_fusion_2",
    "block_all_reduce_sum_f32_kernel",
    "small_reduce_kernel",
    "kernel_3fa2a91c",
    "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)",
    "void deep_ep::elastic::combine_reduce_epilogue_impl<8>(void*)",
    "void hybrid_ep::permute_kernel<512>(void*)",
    "void mori::moe::ConvertDispatchOutputKernel(Args)",
    "void tensorrt_llm::kernels::moe_comm::moeA2APrepareDispatchKernel(int*)",
    "void flashinfer::trtllm_allreduce::rms_norm_kernel<half>(AllReduceParams<half>)",
    "void aiter::local_device_load_rmsnorm<half, 512>(aiter::RankSignals)",
    "void flash::flash_fwd_splitkv_combine_kernel<Traits>(Params)",
    "void moe::combineKernel<float>(float*)",
    "all_gather_matmul_kernel",
    "",
    "_Z",
    "_ZN999",
]


@pytest.mark.parametrize(
    ("name", "operation"), [(name, op) for op, names in COMMUNICATING.items() for name in names]
)
def test_kernels_that_communicate(name, operation):
    assert kernel_communication(name) == (operation,)


@pytest.mark.parametrize("name", COMPUTING)
def test_kernels_that_only_sound_like_it(name):
    assert kernel_communication(name) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("all-reduce-scatter fusion", ("reduce_scatter",)),
        ("all-gather-done.4", ("all_gather",)),
        ("collective-permute-start", ("send_recv",)),
        ("psum_scatter.7", ("reduce_scatter",)),
        ("async-collective-start.1", (None,)),
        ("reduce-window", None),
        ("select-and-scatter", None),
    ],
)
def test_xla_instructions(text, expected):
    assert hlo_communication(text) == expected


def test_a_huge_name_costs_no_more_than_a_short_one():
    names = [piece * 10**6 for piece in ("multimem_", "a::", "<", "_ZN1a")]
    begun = time.process_time()
    assert not any(map(kernel_communication, names))
    assert time.process_time() - begun < 0.1


def test_another_librarys_kernel_is_exposed_communication(tmp_path):
    events = [step(1, 0, 100), launch(1, 1), launch(2, 3)]
    events += [kernel("gemm", 10, 30, 1), kernel("EpDispatchIntraNodeKernel", 40, 50, 2)]
    run = steplens.open(write(tmp_path / "trace.json", events))
    assert run.steps().select("compute_ns", "exposed_comm_ns").rows() == [(30 * US, 50 * US)]
    assert run.table("collectives")["operation"].to_list() == ["all_to_all"]
