"""Runs converted models in torchtitan, on the CPU, and converts its checkpoints back.

    PYTHONPATH=.:TORCHTITAN python benchmarks/conventions/in_torchtitan.py

TORCHTITAN is a folder with release 0.2.2 or a later one, and what that imports.
"""

import dataclasses
import importlib
import inspect
import sys
import tempfile
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from models import CLEAN, LLAMA3_ROPE, TOKENS, check, config_of, main, save_random_model
from safetensors.torch import load_file

from steplens import checkpoint

RELEASE = version("torchtitan").rpartition(".")[0]
# Each debug model's module, flavour and builder of layers.
MODELS = {
    "llama": ("llama3", "debugmodel", "_build_llama3_layers"),
    "mistral": ("llama3", "debugmodel", "_build_llama3_layers"),
    "qwen3": ("qwen3", "debugmodel", "_build_qwen3_layers"),
    "qwen3_moe": ("qwen3", "debugmodel_moe", "_build_qwen3_moe_layers"),
    "deepseek_v3": ("deepseek_v3", "debugmodel", "_build_dsv3_layers"),
    "gpt_oss": ("gpt_oss", "debugmodel", "_build_gptoss_layers"),
}


def _yarn(theta: float, factor: float, **more: Any) -> dict[str, Any]:
    scaling = {"factor": factor, "original_max_position_embeddings": 4096}
    return {"rope_type": "yarn", "rope_theta": theta, **scaling, **more}


def config_for(family: str) -> dict[str, Any]:
    """A config with what the debug models fix: the widths of the stream and of rotary heads."""
    qwen = {"head_dim": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    llama = {"num_attention_heads": 16, "head_dim": 16, "rms_norm_eps": 1e-5}
    latent_eps = 1e-5 if RELEASE == "0.3" else 1e-6
    own = {
        "llama": llama | {"rope_parameters": LLAMA3_ROPE},
        "mistral": llama | {"rope_parameters": LLAMA3_ROPE},
        "qwen3": qwen,
        "qwen3_moe": qwen,
        "deepseek_v3": {"qk_rope_head_dim": 64, "head_dim": 64, "rms_norm_eps": latent_eps},
        "gpt_oss": {
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "num_hidden_layers": 2,
            "rope_parameters": _yarn(150000.0, 32.0, truncate=False),
        },
    }[family]
    return config_of(family, hidden_size=256, vocab_size=2048, **own)


def _layer_arguments(config: dict[str, Any]) -> dict[str, Any]:
    names = {
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads",
        "hidden_dim": "intermediate_size",
        "dense_hidden_dim": "intermediate_size",
        "moe_hidden_dim": "moe_intermediate_size",
        "top_k": "num_experts_per_tok",
        "router_top_k": "num_experts_per_tok",
        **{key: key for key in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
    }
    given = {own: config[key] for own, key in names.items() if key in config}
    return given | {"num_experts": 4, "router_route_norm": True, "mscale": 1.0}


def _grouped_mm(rows: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """PyTorch's own takes only bfloat16 here, and only on a GPU."""
    parts = rows.tensor_split(offs.tolist())
    products = [part @ weight for part, weight in zip(parts, weights, strict=False)]
    return torch.cat([*products, parts[-1].new_zeros(len(parts[-1]), weights.shape[-1])])


class Torchtitan:
    convert_options = {"variant": RELEASE}  # noqa: RUF012

    def __init__(self, config: dict[str, Any]) -> None:
        name, flavor, builder = MODELS[config["model_type"]]
        package = importlib.import_module(f"torchtitan.models.{name}")
        flavors = sys.modules.get(f"{package.__name__}.flavors", package)
        build = getattr(flavors, builder)
        known = inspect.signature(getattr(flavors, "build_mla_moe_layers", build)).parameters
        changes = {key: value for key, value in _layer_arguments(config).items() if key in known}

        def smaller(**given: Any) -> Any:
            if name == "deepseek_v3":
                plain = {"scaling": None if hasattr(given["rope"].scaling, "factor") else "none"}
                if given["router_score_func"] == "softmax":
                    given["router_score_func"] = "sigmoid"
                given["rope"] = dataclasses.replace(given["rope"], **plain)
            return build(**given | changes)

        with mock.patch.object(flavors, builder, smaller):
            if flavors is package:
                made = package.model_registry(flavor, attn_backend="flex").model
            else:
                from torchtitan.config.parallelism import ParallelismConfig

                settings = {"parallelism": ParallelismConfig(), "attn_backend": "flex"}
                made = package.build_model_config(flavor, seq_len=128, **settings)
        self.model = made.build()
        self.model.init_states(buffer_device=torch.device("cpu"))
        self.model.eval()

    def load(self, folder: Path) -> None:
        state = self.model.state_dict()
        dcp.load(state, checkpoint_id=folder)
        self.model.load_state_dict(state)

    def logits(self) -> torch.Tensor:
        tokens = TOKENS[0]
        positions = torch.arange(len(tokens))
        if hasattr(self.model, "_get_attention_metadata"):
            masks = self.model._get_attention_metadata(positions)
            return self.model(tokens, positions, masks)
        masks = self.model.get_attention_masks(positions=positions[None])
        return self.model(tokens[None], positions=positions[None], attention_masks=masks)[0]

    def save(self, folder: Path) -> Path:
        dcp.save(self.model.state_dict(), checkpoint_id=folder)
        return folder


class FirstTorchtitan(Torchtitan):
    """Release 0.2, whose models are built from flat arguments."""

    def __init__(self, config: dict[str, Any]) -> None:
        for name in ("datasets", "datasets.distributed"):
            sys.modules[name] = mock.MagicMock()
        name, flavor, _ = MODELS[config["model_type"]]
        spec = importlib.import_module(f"torchtitan.models.{name}").get_train_spec()
        args = spec.model_args[flavor]
        given = _layer_arguments(config) | {"max_seq_len": 128, "norm_eps": config["rms_norm_eps"]}
        given |= {"inter_dim": given["hidden_dim"], "multiple_of": 1, "ffn_dim_multiplier": 0.0825}
        given["moe_inter_dim"] = given.get("moe_hidden_dim", given["hidden_dim"])
        given["attn_type"] = "flex" if name == "gpt_oss" else "sdpa"
        given["vocab_size"] = config["vocab_size"]
        given |= {"attn_mask_type": "causal", "max_seq_len": 8192 if name == "gpt_oss" else 128}
        args = dataclasses.replace(args, **{k: v for k, v in given.items() if hasattr(args, k)})
        if hasattr(args, "moe_args"):
            score = "sigmoid" if name == "deepseek_v3" else "softmax"
            routing = {"num_experts": 4, "top_k": 2, "route_norm": True, "score_func": score}
            args.moe_args = dataclasses.replace(args.moe_args, use_grouped_mm=False, **routing)
        args.moe_impl = "standard"
        self.model = spec.model_cls(args).float()
        self.has_masks = name == "gpt_oss"

    def logits(self) -> torch.Tensor:
        masks = self.model.get_attention_masks(TOKENS, None) if self.has_masks else None
        return self.model(TOKENS, attention_masks=masks)[0]


def _stepped(parameters: dict[str, torch.Tensor], steps: int) -> torch.optim.Optimizer:
    """Adam after steps whose gradients depend on each element alone, and so on no layout."""
    optimizer = torch.optim.Adam(parameters.items(), lr=0.01)
    for _ in range(steps):
        for parameter in parameters.values():
            parameter.grad = parameter.detach().square() - 0.01
        optimizer.step()
    return optimizer


def check_moments(config: dict[str, Any], scratch: Path) -> None:
    """Converts the state of an optimizer as torchtitan saves it, and has it load that again."""
    package = "optimizer" if RELEASE == "0.3" else "optim"
    flatten = importlib.import_module(
        f"torchtitan.components.{package}.utils"
    ).get_flat_optim_state_dict

    def state_after(steps: int) -> dict[str, Any]:
        job = Torchtitan(config)
        job.load(scratch / "start")
        optimizer = _stepped(dict(job.model.named_parameters()), steps)
        return job.model.state_dict() | {"optimizer": flatten(optimizer)}

    CLEAN.submit(save_random_model, config, scratch / "hf").result()
    checkpoint.convert(scratch / "hf", scratch / "start", to="torchtitan", variant=RELEASE)
    dcp.save(saved := state_after(3), checkpoint_id=scratch / "saved")
    checkpoint.convert(scratch / "saved", scratch / "there", "dcp", to="hf", config=config)
    there = checkpoint.open(scratch / "there")
    weights = load_file(scratch / "hf" / "model.safetensors")
    trained = {name: weight for name, weight in weights.items() if "correction_bias" not in name}
    optimizer = _stepped(trained, 3)
    for name, weight in trained.items():
        for slot, expected in optimizer.state[weight].items():
            found = torch.tensor(there.read(f"optimizer.state.{name}.{slot}"))
            torch.testing.assert_close(found, expected)
    checkpoint.convert(there, scratch / "back", to="torchtitan", variant=RELEASE)
    dcp.load(loaded := state_after(1), checkpoint_id=scratch / "back")
    moments = [key for key in saved["optimizer"] if key.startswith("state.")]
    assert all(torch.equal(loaded["optimizer"][key], saved["optimizer"][key]) for key in moments)


def run(family: str, label: str) -> dict[str, Any]:
    config = config_for(family)
    if RELEASE == "0.2":
        return check(label, "torchtitan", config, FirstTorchtitan(config))
    with tempfile.TemporaryDirectory() as scratch:
        check_moments(config, Path(scratch))
    return check(label, "torchtitan", config, Torchtitan(config))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Flex attention runs uncompiled, and the experts in float32.
    torch.compile = lambda function=None, **_: function or (lambda later: later)
    torch._grouped_mm = _grouped_mm
    torch.Tensor.bfloat16 = lambda self: self
    histc = torch.histc
    torch.histc = lambda values, **bins: histc(values.float(), **bins).to(values.dtype)
    # Release 0.4 imports this from a later PyTorch.
    import torch.distributed.pipelining as pipelining

    pipelining.__getattr__ = lambda name: mock.Mock() if name[0] != "_" else getattr(object, name)
    main(__doc__, {f"torchtitan {RELEASE} {name}": partial(run, name) for name in MODELS})
