"""Compares the planner's memory with the runs in Megatron-LM's own test records.

    python benchmarks/megatron_memory.py MEGATRON_CHECKOUT

Those give the last rank's `torch.cuda.max_memory_allocated`, so the comparison is with the last
pipeline stage. They do not give the number of GPUs. It is taken to be the power of two whose
weights, gradients and optimizer state come nearest to what the run held between steps, so what is
tested is the rest: activations, logits and buffers.
"""

import argparse
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

import yaml

from steplens import SteplensError, cluster
from steplens.models.attention import Attention, LatentAttention
from steplens.models.blocks import MLP, Experts, Projections
from steplens.models.layer import Layer, Norm
from steplens.models.ops import Weight
from steplens.models.recurrent import Mamba2

GIB = 2**30
MIN_PEAK_GIB = 20
DEVICES = ("a100", "h100", "gb200")
VOCABULARIES = {"Llama2Tokenizer": 32_000, "GPTSentencePieceTokenizer": 256_000}
# Nemotron 3's tokenizer, which its tests name only through a variable.
HYBRID_VOCABULARY = 131_072
# These tests are of other jobs, or of kernels that the planner does not assume.
SKIPPED_OPTIONS = ("perform-rl-step", "model-provider", "encoder-num-layers", "rerun-mode")


def model_of(args: dict) -> cluster.ModelSpec:
    hidden = args["hidden-size"]
    heads = args["num-attention-heads"]
    gated = bool(args.get("swiglu"))
    activation = "silu" if gated else "relu2" if args.get("squared-relu") else "gelu"
    mlp = MLP(width=args.get("ffn-hidden-size", 4 * hidden), gated=gated, activation=activation)
    if args.get("multi-latent-attention"):
        attention = LatentAttention(
            heads=heads,
            head_dim=args["qk-head-dim"],
            rope_dim=args["qk-pos-emb-head-dim"],
            v_dim=args["v-head-dim"],
            q_rank=args["q-lora-rank"],
            kv_rank=args["kv-lora-rank"],
        )
    else:
        attention = Attention(
            heads=heads,
            kv_heads=args.get("num-query-groups", heads),
            head_dim=args.get("kv-channels", hidden // heads),
            rotary=args.get("position-embedding-type") == "rope",
        )
    blocks = {"*": attention, "-": mlp}
    if "num-experts" in args:
        blocks["E"] = Experts(
            count=args["num-experts"],
            active=args["moe-router-topk"],
            width=args.get("moe-ffn-hidden-size", mlp.width),
            shared_width=args.get("moe-shared-expert-intermediate-size", 0),
            latent=args.get("moe-latent-size", 0),
            gated=gated,
            activation=activation,
        )
    if pattern := args.get("hybrid-layer-pattern"):
        blocks["M"] = Mamba2(
            heads=args["mamba-num-heads"], head_dim=64, state=128, groups=8, conv=4, chunk=128
        )
        main, *mtp = pattern.split("/")
    else:
        # A frequency is written as in ([0]*3+[1]*11).
        dense = str(args.get("moe-layer-freq", "")).partition("[0]*")[2].partition("+")[0]
        dense = int(dense or 0) if "E" in blocks else args["num-layers"]
        main = ["*-"] * dense + ["*E"] * (args["num-layers"] - dense)
        mtp = main[-1:] * args.get("mtp-num-layers", 0)
    norm = Norm() if args.get("normalization") == "RMSNorm" else Norm("layernorm", 2)

    def layer(kinds: str, *first: Projections) -> Layer:
        return Layer(hidden=hidden, blocks=(*first, *map(blocks.get, kinds)), norm=norm)

    join = Projections((Weight("mtp_join", hidden, 2 * hidden),))
    vocab = VOCABULARIES.get(args["tokenizer-type"]) if not pattern else HYBRID_VOCABULARY
    return cluster.ModelSpec(
        hidden=hidden,
        vocab=args.get("vocab-size", vocab),
        layers=tuple(map(layer, main)),
        mtp_layers=tuple(layer(kinds, join) for kinds in mtp),
        tied=not args.get("untie-embeddings-and-output-weights"),
    ).with_mtp()


def estimates(args: dict, device: str) -> Iterator[cluster.StepEstimate]:
    """Estimate the run on each power of two of replicas that its layout allows."""
    model = model_of(args)
    pp = args.get("pipeline-model-parallel-size", 1)
    per_chunk = args.get("num-layers-per-virtual-pipeline-stage")
    chunks = args["num-layers"] // pp // per_chunk if per_chunk else 1
    stages = ()
    if spelled := args.get("pipeline-model-parallel-layout"):
        # Bars part the stages, and a group in brackets repeats, as in (tt|)*5.
        spelled = re.sub(r"\((.*?)\)\*(\d+)", lambda group: group[1] * int(group[2]), spelled)
        spelled = re.sub(r"t\*(\d+)", lambda run: "t" * int(run[1]), spelled)
        sizes = [part.count("t") + part.count("m") for part in spelled.split("|")]
        chunks = len(sizes) // pp
        stages = tuple(sum(sizes[stage::pp]) for stage in range(pp))
    first_batch = str(args.get("step-batch-size-schedule", "")).partition(":")[2].partition(" ")[0]
    training = cluster.Training(
        seq_len=args["seq-length"],
        global_batch=args.get("global-batch-size") or int(first_batch),
        precision="mxfp8" if args.get("fp8-recipe") == "mxfp8" else "bf16",
        bf16_gradients=bool(args.get("grad-reduce-in-bf16")),
    )
    layout = cluster.Parallelism(
        tp=args["tensor-model-parallel-size"],
        pp=pp,
        ep=args.get("expert-model-parallel-size", 1),
        expert_tp=args.get("expert-tensor-parallel-size"),
        zero=1,
        micro_batch=args["micro-batch-size"],
        schedule="interleaved" if chunks > 1 else "1f1b",
        chunks=chunks,
        stage_layers=stages,
        sequence_parallel=bool(args.get("sequence-parallel")),
    )
    for power in range(10):
        try:
            yield cluster.estimate_step(device, model, training, replace(layout, dp=2**power))
        except SteplensError:
            continue


def numbers(record: dict, name: str) -> list[float]:
    values = record.get(name, {}).get("values", {}).values()
    return [value for value in values if isinstance(value, int | float)]


def state_bytes(step: cluster.StepEstimate) -> int:
    stage = step.last_stage
    return stage.weights_bytes + stage.gradients_bytes + stage.optimizer_bytes


def main(checkout: Path) -> None:
    errors = []
    print("| Run | Device | GPUs | Held | Ours | Peak | Ours |")
    for config in sorted(checkout.glob("tests/functional_tests/test_cases/*/*/model_config.yaml")):
        options = yaml.safe_load(config.read_text()).get("MODEL_ARGS") or {}
        args = {name.removeprefix("--"): value for name, value in options.items()}
        is_other = any(name in args for name in SKIPPED_OPTIONS) or "infer" in config.parent.name
        if is_other or args.get("attention-backend") == "unfused":
            continue
        for golden in sorted(config.parent.glob("golden_values_dev_dgx_*.json")):
            record = json.loads(golden.read_text())
            peak = max(numbers(record, "mem-max-allocated-bytes"), default=0)
            device = golden.stem.rpartition("_")[2]
            # A test for one device may still hold the record of the test that it was copied from.
            is_stale = config.parent.name.endswith("gb200") and device != "gb200"
            if peak < MIN_PEAK_GIB * GIB or is_stale or device not in DEVICES:
                continue
            held = median(numbers(record, "mem-allocated-bytes"))
            step = min(estimates(args, device), key=lambda step: abs(state_bytes(step) - held))
            ours = step.last_stage.peak_bytes
            errors.append(peak / ours)
            sizes = (f"{size / GIB:.1f}" for size in (held, state_bytes(step), peak, ours))
            cells = config.parent.name, device, step.parallelism.devices, *sizes
            print(f"| {' | '.join(map(str, cells))} |")
    error = mean(abs(1 / ratio - 1) for ratio in errors)
    extremes = f"×{min(errors):.2f} to ×{max(errors):.2f}"
    print(f"{len(errors)} runs, {error:.1%} off; the measured peak is {extremes}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    main(parser.parse_args().checkout)
