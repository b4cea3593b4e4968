"""Times `convert --to` under a memory cap, and torchtitan's own script beside it. Linux only.

    PYTHONPATH=benchmarks python benchmarks/conventions/speed.py --layers 19    # 10 GB, each way
    PYTHONPATH=benchmarks:CHECKOUT python benchmarks/conventions/speed.py --torchtitan CHECKOUT

The first converts a Llama with the widths of the 8B model. The second has those of the 1B model and
few layers, since the script holds it all in memory. CHECKOUT is one of torchtitan 0.3.
"""

import argparse
import json
import math
import shutil
import statistics
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import Cost, measure

from steplens import checkpoint

LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "tie_word_embeddings": False}
SMALL = {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
# Runs the script on the 1B model with fewer layers, and prints how long its imports took.
RUNNER = """
import runpy, sys, time
started = time.perf_counter()
import torchtitan.components.checkpointer, torchtitan.models.llama3 as llama
print(time.perf_counter() - started)
layers, build = int(sys.argv.pop(1)), llama._build_llama3_layers
llama._build_llama3_layers = lambda **given: build(**given | {"n_layers": layers})
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def write_llama(folder: Path, widths: dict, layers: int, dtype: str) -> None:
    hidden = widths["hidden_size"]
    ffn = widths["intermediate_size"]
    shapes = {"model.embed_tokens": (128256, hidden), "model.norm": (hidden,)}
    shapes |= {} if widths["tie_word_embeddings"] else {"lm_head": (128256, hidden)}
    layer = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    layer |= {f"self_attn.{role}_proj": (hidden, hidden) for role in "qo"}
    layer |= {f"self_attn.{role}_proj": (hidden // 4, hidden) for role in "kv"}
    layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (ffn, hidden))
    layer["mlp.down_proj"] = (hidden, ffn)
    shapes |= {f"model.layers.{n}.{key}": s for n in range(layers) for key, s in layer.items()}
    values = np.random.default_rng(0).normal(size=4_000_037).astype(np.float32)
    block = values if dtype == "F32" else (values.view(np.uint32) >> 16).astype(np.uint16)
    table = {}
    at = 0
    for name, shape in shapes.items():
        offsets = [at, at := at + block.itemsize * math.prod(shape)]
        table[f"{name}.weight"] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    folder.mkdir()
    config = {"model_type": "llama", "num_hidden_layers": layers, **COMMON, **widths}
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        header = json.dumps(table).encode()
        file.write(struct.pack("<Q", len(header)) + header)
        for start in range(0, at, block.nbytes):
            file.write(block.data.cast("B")[: at - start])


def convert(source: Path, out: Path, *flags: str) -> Cost:
    command = [sys.executable, "-m", "steplens", "checkpoint", "convert", source, out, *flags]
    return measure([*command, "--max-memory=512MB", "--json"])


def report(label: str, cost: Cost) -> None:
    moved = json.loads(cost.output)
    sizes = f"read {moved['bytes_read'] / 1e9:.1f} GB, wrote {moved['bytes_written'] / 1e9:.1f} GB"
    print(f"{label:<24}{cost}, {cost.cpu_seconds:.1f} s of CPU; {sizes}", flush=True)


def each_way(work: Path, layers: int, targets: list[str]) -> None:
    write_llama(work / "hf", LARGE, layers, "BF16")
    for to in targets:
        ranks = ["--ranks=8"] if to == "torchtitan" else []
        report(f"hf to {to}", convert(work / "hf", work / to, f"--to={to}", *ranks))
        report(f"{to} to hf", convert(work / to, work / "back", "--to=hf"))
        shutil.rmtree(work / to)
        assert checkpoint.diff(work / "hf", work / "back").same
        shutil.rmtree(work / "back")


def beside_torchtitan(work: Path, layers: int, checkout: Path, repeats: int) -> None:
    write_llama(work / "hf", SMALL, layers, "F32")
    convert(work / "hf", work / "titan", "--to=torchtitan", "--variant=0.3", "--ranks=8")
    (work / "hf" / "model.safetensors").unlink()
    script = checkout / "scripts" / "checkpoint_conversion" / "convert_to_hf.py"
    command = [sys.executable, "-c", RUNNER, str(layers), script, work / "titan", work / "theirs"]
    command += ["--model_flavor=1B", f"--hf_assets_path={work / 'hf'}", "--export_dtype=float32"]
    ratios = []
    for _ in range(repeats):
        theirs = measure(command)
        imports = float(theirs.output.split()[0])
        print(f"{'convert_to_hf.py':<24}{theirs}, {theirs.cpu_seconds:.1f} s of CPU; ", end="")
        print(f"imports took {imports:.1f} s")
        report("steplens", ours := convert(work / "titan", work / "ours", "--to=hf"))
        ratios.append((theirs.seconds / ours.seconds, (theirs.seconds - imports) / ours.seconds))
        shutil.rmtree(work / "theirs" / "sharded", ignore_errors=True)
        assert checkpoint.diff(work / "theirs", work / "ours").same
        for name in ("theirs", "ours"):
            shutil.rmtree(work / name)
    whole, bare = map(statistics.median, zip(*ratios, strict=True))
    print(f"{whole:.1f} times as fast, or {bare:.1f} without the imports; the tensors are the same")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--to", action="append", choices=["torchtitan", "megatron", "maxtext"])
    parser.add_argument("--torchtitan", type=Path, metavar="CHECKOUT")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, help="a folder on the disk to be used")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.work) as work:
        if args.torchtitan:
            beside_torchtitan(Path(work), args.layers, args.torchtitan, args.repeats)
        else:
            each_way(Path(work), args.layers, args.to or ["torchtitan"])


if __name__ == "__main__":
    main()
