"""Sends a Llama from 3 FSDP ranks to 2 tensor-parallel ranks, between two launches of torchrun.

    python benchmarks/weight_sync.py [--hidden 2048] [--layers 4]

The trainer has transformers' model in float32, and the server torchtitan's layout in bfloat16, so
every tensor is renamed and cast, and q and k are permuted. The server checks each round against a
conversion of the same weights on disk, and is launched a second time for the last round.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3


def train(root: Path) -> None:
    import torch
    import torch.distributed as dist
    import transformers

    from steplens import checkpoint
    from steplens.core.torch_compat import fully_shard

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(root)
        model = transformers.AutoModelForCausalLM.from_config(config)
    fully_shard(model).to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())
    with checkpoint.WeightSender(root / "address") as sender, torch.no_grad():
        for version in range(1, ROUNDS + 1):
            for parameter in model.parameters():
                parameter.to_local().normal_()
            checkpoint.save(root / f"version{version}", model)
            start = time.perf_counter()
            sender.publish(model, version, dtype="bfloat16")
            say(
                f"round {version}: publish held the trainer for {time.perf_counter() - start:.2f} s"
            )
            sender.wait()
        sent = torch.tensor(sender.bytes_sent)
        dist.all_reduce(sent)
        size = 2 * sum(parameter.numel() for parameter in model.parameters())
        say(f"sent {sent / ROUNDS / size:.4f} times the model's {size / 1e6:.0f} MB in each round")


def serve(root: Path, last: int) -> None:
    import torch
    import torch.distributed as dist

    from steplens import checkpoint
    from steplens.core.torch_compat import DeviceMesh, Replicate, Shard, distribute_tensor

    mesh = DeviceMesh("cpu", [0, 1])
    to_titan = checkpoint.TensorMap.for_model(root, "torchtitan")
    receiver = checkpoint.WeightReceiver(root / "address", to_titan)
    while receiver.available() is None:
        time.sleep(0.1)
    entries = checkpoint.open(root / "version1").entries.values()
    state = {}
    for name, shape in to_titan.plan({e.name: e.shape for e in entries}).shapes.items():
        cut = Shard(int(name.endswith(("wo.weight", "w2.weight"))))
        placements = [cut if len(shape) > 1 else Replicate()]
        state[name] = distribute_tensor(torch.zeros(shape, dtype=torch.bfloat16), mesh, placements)
    for version in range(1 if last < ROUNDS else ROUNDS, last + 1):
        while receiver.available() != version:
            time.sleep(0.02)
        dist.barrier()
        start = time.perf_counter()
        update = receiver.receive(state, version)
        seconds = time.perf_counter() - start
        expected = {name: torch.empty_like(tensor) for name, tensor in state.items()}
        checkpoint.load(root / f"version{version}", expected, tensor_map=to_titan)
        if not all(
            torch.equal(state[name].to_local(), t.to_local()) for name, t in expected.items()
        ):
            raise SystemExit(f"round {version}: the weights differ")
        rate = 2 * update.bytes / seconds / 1e9
        say(f"round {version}: received in {seconds:.2f} s, {rate:.2f} GB/s, bit for bit")


def say(text: str) -> None:
    if os.environ["RANK"] == "0":
        print(text, flush=True)


def launch(ranks: int, *arguments: object) -> subprocess.Popen[bytes]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.Popen([*torchrun, *meeting, __file__, *map(str, arguments)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        import torch.distributed as dist

        dist.init_process_group("gloo")
        root = Path(args.job[0])
        train(root) if args.job[1] == "train" else serve(root, int(args.job[1]))
        dist.barrier()
        os._exit(0)
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {
            "model_type": "llama",
            "hidden_size": args.hidden,
            "intermediate_size": 4 * args.hidden,
            "num_hidden_layers": args.layers,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "vocab_size": 8192,
        }
        Path(scratch, "config.json").write_text(json.dumps(sizes))
        trainer = launch(3, "--job", scratch, "train")
        for last in (ROUNDS - 1, ROUNDS):
            if launch(2, "--job", scratch, last).wait():
                trainer.terminate()
                break
        raise SystemExit(trainer.wait())


if __name__ == "__main__":
    main()
