"""Has Megatron-LM save tiny models on CPU processes, in both its formats, and keeps them for tests.

    PYTHONPATH=MEGATRON_CHECKOUT python scripts/make_megatron_fixtures.py [OUTPUT [JOB...]]

The arguments, the model, the optimizer and the saving are Megatron's own; only its calls to CUDA
are pointed at the CPU. The fixtures are of its commit df0430d (0.13). Each archive has the rank
folders under `torch`, and `expected.safetensors`, which is what PyTorch reads from the same model's
`torch_dist` save. That save is kept too where it has the optimizer.
"""

import contextlib
import os
import shutil
import sys
import tarfile
import tempfile
import typing
import warnings
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import typing_extensions
from safetensors.torch import save_file
from torch.distributed.checkpoint import filesystem

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "checkpoint" / "megatron"
COMMON = """--hidden-size 8 --num-attention-heads 4 --ffn-hidden-size 12 --seq-length 4
--max-position-embeddings 4 --micro-batch-size 1 --vocab-size 14 --make-vocab-size-divisible-by 4
--tokenizer-type NullTokenizer --transformer-impl local --use-cpu-initialization --lr 0.1
--no-gradient-accumulation-fusion --no-persist-layer-norm --no-masked-softmax-fusion
--no-rope-fusion --train-iters 9 --save-interval 9 --save saved --distributed-backend gloo"""
LLAMA = """--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
--untie-embeddings-and-output-weights"""
GQA = "--group-query-attention --num-query-groups 2 --add-qkv-bias"
MOE = "--num-experts 4 --moe-ffn-hidden-size 6 --moe-token-dispatcher-type alltoall"
TP = "--tensor-model-parallel-size 2"
PP = "--pipeline-model-parallel-size 2"
VIRTUAL = "--num-layers-per-virtual-pipeline-stage 1"
EP = "--expert-model-parallel-size 2 --sequence-parallel"
# Name: processes, and arguments.
JOBS = {
    "llama": (4, f"--num-layers 4 {LLAMA} {GQA} {TP} {PP} {VIRTUAL}"),
    "gpt": (4, f"--num-layers 3 {TP} {PP} --decoder-first-pipeline-num-layers 1"),
    "mixtral": (4, f"--num-layers 2 {LLAMA} {GQA} {MOE} {TP} {EP}"),
    "grouped": (4, f"--num-layers 1 {LLAMA} {MOE} {TP} {EP} --moe-grouped-gemm"
                   " --moe-use-legacy-grouped-gemm --bf16"),
    "deepseek": (4, f"""--num-layers 3 {LLAMA} {MOE} {TP} {PP} {EP}
        --expert-tensor-parallel-size 1 --decoder-first-pipeline-num-layers 2 --q-lora-rank 4
        --moe-shared-expert-intermediate-size 4 --multi-latent-attention --moe-layer-freq [0,1,1]
        --kv-lora-rank 6 --qk-head-dim 2 --qk-pos-emb-head-dim 2 --v-head-dim 2 --qk-layernorm"""),
    "optimizer": (4, f"--num-layers 2 {LLAMA} {GQA} {TP} --use-distributed-optimizer"),
    "legacy": (4, f"--num-layers 2 {TP} {PP} --use-legacy-models --ckpt-format torch"),
    "legacy-whole": (1, "--num-layers 2 --use-legacy-models --ckpt-format torch"),
}  # fmt: skip


def on_cpu(make: typing.Any) -> typing.Any:
    def made(*args: typing.Any, **options: typing.Any) -> torch.Tensor:
        return make(*args, **options | ({"device": "cpu"} if "device" in options else {}))

    return made


def without_cuda() -> None:
    np.product = np.prod
    typing.override = typing_extensions.override
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.get_rng_state = lambda *_: torch.zeros(1, dtype=torch.uint8)
    torch.get_rng_state = torch.cuda.get_rng_state
    torch.cuda.synchronize = torch.cuda.set_device = lambda *_: None
    torch.cuda.get_device_properties = lambda *_: mock.Mock(major=9, minor=0)
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.Stream = torch.cuda.current_stream = mock.Mock
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    # Megatron from before PyTorch 2.8 does not pass this.
    filesystem._write_item.__defaults__ = (filesystem.SerializationFormat.TORCH_SAVE,)
    torch.compile = lambda function=None, **_: function or (lambda later: later)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    for name in ("grouped_gemm", "fused_layer_norm_cuda", "triton", "triton.language"):
        sys.modules[name] = mock.MagicMock(__version__="3.4.0", __spec__=mock.Mock())


def build(args: typing.Any) -> list[torch.nn.Module]:
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.torch_norm import WrappedTorchNorm
    from megatron.training import get_model
    from megatron.training.arguments import core_transformer_config_from_args

    # PyTorch's norms refuse sequence parallelism, which changes nothing that is saved.
    norms = {"RMSNorm": torch.nn.RMSNorm, "LayerNorm": torch.nn.LayerNorm}
    WrappedTorchNorm.__new__ = lambda _, hidden_size, **__: norms[args.normalization](hidden_size)

    # The plain attention does not take the sizes that multi-latent attention gives it.
    attention = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda self, k_channels=0, v_channels=0, **rest: attention(
        self, **rest
    )

    def provide(pre_process: bool, post_process: bool, **more: typing.Any) -> torch.nn.Module:
        config = more.pop("config", None) or core_transformer_config_from_args(args)
        ends = {"pre_process": pre_process, "post_process": post_process}
        if getattr(args, "use_legacy_models", False):
            from megatron.legacy.model import GPTModel as LegacyModel

            return LegacyModel(config, **ends)
        stage = {key: more[key] for key in ("vp_stage",) if key in more}
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, False, normalization=args.normalization, **stage
        )
        return GPTModel(
            config,
            spec,
            args.padded_vocab_size,
            args.max_position_embeddings,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            **ends,
            **stage,
        )

    return get_model(provide, wrap_with_ddp=args.use_distributed_optimizer)


def fill(chunks: list[torch.nn.Module]) -> None:
    """Gives each parameter values of its own, and equal ones to copies.

    A part of a tensor that is cut gets its slice of a whole that depends only on the layer.
    """
    from megatron.core import mpu

    for chunk in chunks:
        layers = {n: m.layer_number for n, m in chunk.named_modules() if hasattr(m, "mlp")}
        for name, weight in chunk.named_parameters():
            for prefix, number in layers.items():
                name = name.replace(f"{prefix}.", f"layer{number}.")
            is_expert = ".experts." in name
            group = mpu.get_expert_tensor_parallel_group() if is_expert else None
            group = group or mpu.get_tensor_model_parallel_group()
            name += str(mpu.get_expert_model_parallel_rank()) if is_expert else ""
            seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            shape = list(weight.shape)
            axis = weight.partition_dim if getattr(weight, "tensor_model_parallel", 0) else None
            if axis is not None:
                shape[axis] *= group.size()
            whole = torch.randint(-127, 128, shape, generator=seeded) / 64
            weight.data.copy_(
                whole if axis is None else whole.chunk(group.size(), axis)[group.rank()]
            )


def stepped_optimizer(args: typing.Any, chunks: list[torch.nn.Module]) -> typing.Any:
    """The distributed optimizer, with moments that are twice, and the square of, each weight."""
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    config = OptimizerConfig(lr=args.lr, use_distributed_optimizer=True)
    with mock.patch(
        "torch.Tensor.type", lambda x, *to: x.to(*to) if to else "torch.cuda.FloatTensor"
    ):
        optimizer = get_megatron_optimizer(config, chunks)
    for inner in getattr(optimizer, "chained_optimizers", [optimizer]):
        for shard in (p for group in inner.optimizer.param_groups for p in group["params"]):
            moments = {"exp_avg": 2 * shard.detach(), "exp_avg_sq": shard.detach().square()}
            inner.optimizer.state[shard] = {"step": torch.tensor(1.0), **moments}
    return optimizer


def run(rank: int, name: str, scratch: str) -> None:
    from megatron.core import mpu
    from megatron.core.tensor_parallel import random
    from megatron.training import arguments, checkpointing, global_vars

    size, flags = JOBS[name]
    os.chdir(scratch)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    sys.argv = ["pretrain_gpt.py", *COMMON.split(), *flags.split()]
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=size)
    with contextlib.redirect_stdout(None):
        args = arguments.parse_args()
        arguments.validate_args(args)
        global_vars.set_global_variables(args)
        mpu.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        )
        random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
        chunks = build(args)
        fill(chunks)
        optimizer = stepped_optimizer(args, chunks) if args.use_distributed_optimizer else None
        for format in ["torch"] if "--use-legacy-models" in flags else ["torch", "torch_dist"]:
            args.save = args.ckpt_format = format
            args.use_dist_ckpt = format == "torch_dist"
            args.no_save_rng = optimizer is None
            checkpointing.save_checkpoint(7, chunks, optimizer, None, 0)
    for helper in torch.multiprocessing.active_children():
        helper.terminate()
    os._exit(0)


def read_with_pytorch(folder: Path) -> dict[str, torch.Tensor]:
    stated = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in stated.items()
        if hasattr(entry, "size") and not name.startswith("optimizer")
    }
    dcp.load(state, checkpoint_id=folder)
    return state


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    warnings.simplefilter("ignore")
    import torch._dynamo  # It refuses to start once functions of PyTorch are replaced.

    without_cuda()
    import megatron.training  # noqa: F401 (once, before the processes fork)

    output = Path(sys.argv[1]) if sys.argv[1:] else FIXTURES
    output.mkdir(exist_ok=True)
    for name in sys.argv[2:] or JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.start_processes(
                run, (name, scratch), JOBS[name][0], start_method="fork"
            )
            if (saved := Path(scratch, "torch_dist")).exists():
                save_file(
                    read_with_pytorch(saved / "iter_0000007"), f"{scratch}/expected.safetensors"
                )
                if name != "optimizer":
                    shutil.rmtree(saved)
            with tarfile.open(output / f"{name}.tar.xz", "w:xz") as archive:
                for path in sorted(Path(scratch).glob("[te]*")):
                    archive.add(path, path.name, filter=anonymous)
        print(name, "saved")


if __name__ == "__main__":
    main()
