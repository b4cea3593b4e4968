r"""Times conversions that compute: quantizing, dequantizing, unpacking MXFP4, merging an adapter.

    python benchmarks/computed_weights.py [--layers N] [--max-memory 256MB]
    TRITON_INTERPRET=1 PYTHONPATH=CHECKOUT/inference \
        python benchmarks/computed_weights.py --deepseek

Each is the whole command, with its read-back, on layers of Llama 3 8B or experts of gpt-oss.
`--deepseek` instead compares the bits with those of DeepSeek-V3's own kernel, which needs Triton.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from steplens import checkpoint
from tests.checkpoint.samples import write_safetensors

SHAPES = {
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "mlp.gate_proj": (14336, 4096),
    "mlp.up_proj": (14336, 4096),
    "mlp.down_proj": (4096, 14336),
}
RANK = 16
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return np.resize(RANDOM.normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16), shape)


def write_inputs(root: Path, layers: int) -> None:
    factors = {}
    for layer in range(layers):
        modules = {f"model.layers.{layer}.{name}": shape for name, shape in SHAPES.items()}
        weights = {f"{name}.weight": normal(*shape) for name, shape in modules.items()}
        write_safetensors(root / "bf16" / f"{layer}.safetensors", weights)
        for name, (rows, columns) in modules.items():
            factors[f"{name}.lora_A.weight"] = normal(RANK, columns)
            factors[f"{name}.lora_B.weight"] = normal(rows, RANK)
        experts = {
            f"{layer}.gate_up_proj_blocks": RANDOM.integers(0, 256, (12, 5760, 90, 16), np.uint8),
            f"{layer}.gate_up_proj_scales": RANDOM.integers(110, 130, (12, 5760, 90), np.uint8),
        }
        write_safetensors(root / "mxfp4" / f"{layer}.safetensors", experts)
    (root / "bf16" / "config.json").write_text('{"model_type": "llama"}')
    write_safetensors(root / "lora" / "adapter_model.safetensors", factors)
    (root / "lora" / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 32}))


def measure(root: Path, title: str, *arguments: str) -> None:
    command = [sys.executable, "-m", "steplens", "checkpoint", "convert", *arguments]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--no-sync", "--json"], cwd=root, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    done = json.loads(output)
    count = sum(np.prod(row["shape"]) for row in done["rows"])
    print(
        f"{title:14} {count / 1e6:6.0f} M weights {seconds:6.1f} s "
        f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU) {count / seconds / 1e6:5.0f} M/s  "
        f"peak {usage.ru_maxrss / 1e3:.0f} MB  read {done['bytes_read'] / 1e6:.0f} MB"
    )


def compare_with_deepseek(root: Path) -> None:
    import kernel
    import torch

    # The last block of rows is short, as in kv_a_proj_with_mqa.
    stored = RANDOM.uniform(-448, 448, (576, 384)).astype(ml_dtypes.float8_e4m3fn)
    scales = RANDOM.uniform(1e-5, 1e-3, (5, 3)).astype(np.float32)
    write_safetensors(root / "model.safetensors", {"w": stored, "w_scale_inv": scales})
    ours = checkpoint.load(root, {"w": torch.empty(576, 384)})["w"]
    weight = torch.from_numpy(stored.view(np.uint8)).view(torch.float8_e4m3fn)
    theirs = kernel.weight_dequant(weight, torch.from_numpy(scales))
    print(f"{int((ours != theirs).sum())} of {ours.numel():,} values differ from weight_dequant")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--max-memory", default="256MB")
    parser.add_argument("--deepseek", action="store_true")
    args = parser.parse_args()
    cap = f"--max-memory={args.max_memory}"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        if args.deepseek:
            compare_with_deepseek(root)
            return
        # In a process of its own, since a child's peak counts the memory that it was forked with.
        if not (writer := os.fork()):
            write_inputs(root, args.layers)
            os._exit(0)
        os.waitpid(writer, 0)
        measure(root, "copy", "bf16", "copy", cap)
        measure(root, "bf16 to fp8", "bf16", "fp8", "--quantize=fp8", cap)
        measure(root, "fp8 to bf16", "fp8", "wide", "--cast=bf16", cap)
        measure(root, "MXFP4 to bf16", "mxfp4", "unpacked", "--cast=bf16", cap)
        measure(root, "merge LoRA", "bf16", "merged", "--merge-adapter=lora", cap)


if __name__ == "__main__":
    main()
