"""Gives printed recipes to a trainer's own argument parser.

    PYTHONPATH=CHECKOUT python benchmarks/trainer_recipes.py megatron|torchtitan

That checks each option's name and value, and in torchtitan how they go together. Megatron-LM's
further validation needs a GPU.
"""

import argparse
from itertools import product

from steplens.cluster import ModelSpec, Parallelism, Recipe, Training, recipe

DENSE = ModelSpec.from_config({"model_type": "llama"})
EXPERTS = ModelSpec.from_config({"model_type": "deepseek_v3"})
INTERLEAVED = {"zero": 1, "schedule": "interleaved", "chunks": 4}
SELECTIVE = {"recompute": "selective", "recomputed": ("norm", "latent_up", "activation")}
LAYOUTS = [
    (DENSE, Parallelism(dp=2, tp=4, pp=4, cp=2, async_tp=True, **INTERLEAVED)),
    (DENSE, Parallelism(dp=32, zero=3, shard_group=8, recompute="full")),
    (EXPERTS, Parallelism(dp=16, tp=2, pp=8, ep=32, expert_tp=1, async_ep=True, **INTERLEAVED)),
    (EXPERTS, Parallelism(dp=64, ep=8, zero=2, **SELECTIVE)),
    (DENSE, Parallelism(dp=2, tp=4, pp=4, cp=2, async_tp=True, **INTERLEAVED | {"zero": 2})),
    (DENSE, Parallelism(dp=8, tp=2, zero=3, sequence_parallel=False)),
    (EXPERTS, Parallelism(dp=32, pp=4, ep=8, zero=3, recompute="full")),
]
SETTINGS = [
    *({"precision": name} for name in ("fp32", "bf16", "fp16", "fp8", "mxfp8", "nvfp4")),
    *({"optimizer": name} for name in ("adamw-bf16", "adamw-8bit")),
    {"bf16_gradients": True},
    {"offload": ("activations", "optimizer")},
]


def parse_megatron(model: ModelSpec, made: Recipe) -> bool:
    from megatron.training.arguments import add_megatron_arguments

    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_megatron_arguments(parser)
    parser.parse_args(made.megatron)
    return True


def parse_torchtitan(model: ModelSpec, made: Recipe) -> bool:
    from torchtitan.components import quantization
    from torchtitan.config import ConfigManager

    if made.torchtitan is None:
        return False
    config = "deepseek_v3_671b" if model.experts else "llama3_8b"
    module = config.rpartition("_")[0]
    ConfigManager().parse_args([f"--module={module}", f"--config={config}", *made.torchtitan])
    for name in made.torchtitan_converters:
        assert issubclass(getattr(quantization, name), quantization.QuantizationConverter)
    return True


PARSERS = {"megatron": parse_megatron, "torchtitan": parse_torchtitan}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=PARSERS)
    parse = PARSERS[parser.parse_args().trainer]
    accepted = [
        parse(model, recipe(model, Training(seq_len=4096, global_batch=512, **settings), layout))
        for (model, layout), settings in product(LAYOUTS, SETTINGS)
    ]
    print(f"{sum(accepted)} recipes were accepted, and {accepted.count(False)} have no options")


if __name__ == "__main__":
    main()
