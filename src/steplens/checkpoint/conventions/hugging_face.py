"""Hugging Face transformers, whose layout the values of all others are stated against."""

from steplens.checkpoint.conventions.architecture import FAMILIES, LM_HEAD, Part
from steplens.checkpoint.conventions.base import Convention, Place, gate_or_up, torch_axes

_OUTSIDE = {"embedding": "embed_tokens", "final_norm": "norm"}
_MODULES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
    **{role: f"self_attn.{role}_proj" for role in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")},
    "latent_q": "self_attn.q_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "q_a_norm": "self_attn.q_a_layernorm",
    "kv_a": "self_attn.kv_a_proj_with_mqa",
    "kv_norm": "self_attn.kv_a_layernorm",
    **{role: f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    "router": "mlp.gate",
    "shared_router": "mlp.shared_expert_gate",
    "mtp_join": "eh_proj",
    "mtp_embedding_norm": "enorm",
    "mtp_hidden_norm": "hnorm",
    "mtp_norm": "shared_head.norm",
    "mtp_embedding": "embed_tokens",
    "mtp_head": "shared_head.head",
}
_MIXTRAL_MATRICES = {"gate": "w1", "down": "w2", "up": "w3"}


class HuggingFace(Convention):
    name = "hf"
    title = "Hugging Face"
    format = "safetensors"
    families = FAMILIES
    known_variants = ("stacked",)

    def places(self, part: Part) -> list[Place]:
        if part == LM_HEAD:
            return [Place("lm_head.weight", torch_axes(part), is_optional=self.model.spec.tied)]
        if part.layer is None:
            found = [Place(f"{_OUTSIDE[part.role]}.weight", torch_axes(part))]
        else:
            own = self._layer_places(part)
            found = [place._replace(name=f"layers.{part.layer}.{place.name}") for place in own]
        # Beside Gemma 3's vision tower, the language model lies deeper.
        stems = (
            ["model", "model.language_model"] if self.model.family == "gemma3_text" else ["model"]
        )
        return [place._replace(name=f"{stem}.{place.name}") for stem in stems for place in found]

    def _layer_places(self, part: Part) -> list[Place]:
        family = self.model.family
        role = part.role
        axes = torch_axes(part)
        if role.startswith("expert_"):
            return self._gpt_oss_experts(part) if family == "gpt_oss" else self._experts(part)
        if role == "sinks":
            return [Place("self_attn.sinks", axes)]
        if role == "router_balance":
            is_unused = self.model.is_unused(part)
            return [] if is_unused else [Place("mlp.gate.e_score_correction_bias", axes)]
        modules = [_MODULES.get(role, "")]
        if role in ("shared_gate", "shared_up", "shared_down"):
            block = "shared_expert" if family == "qwen2_moe" else "shared_experts"
            modules = [f"mlp.{block}.{role.removeprefix('shared_')}_proj"]
        elif role == "mlp_norm" and family in ("gemma2", "gemma3_text"):
            modules = ["pre_feedforward_layernorm"]
        elif role == "router" and family == "gpt_oss":
            modules = ["mlp.router"]
        elif role == "router" and family == "mixtral":
            modules.insert("stacked" in self.variants, "block_sparse_moe.gate")
        return [Place(f"{module}.{part.kind}", axes) for module in modules if module]

    def _experts(self, part: Part) -> list[Place]:
        """Files have a tensor for each expert. In memory, transformers 5 stacks them."""
        matrix = part.role.removeprefix("expert_")
        name = f"mlp.experts.{{expert}}.{matrix}_proj.weight"
        if self.model.family == "mixtral":
            name = f"block_sparse_moe.experts.{{expert}}.{_MIXTRAL_MATRICES[matrix]}.weight"
        apart = Place(name, torch_axes(part))
        stacked = Place("mlp.experts.gate_up_proj", "expert (ffn + ffn) hidden", gate_or_up(part))
        if matrix == "down":
            stacked = Place("mlp.experts.down_proj", "expert hidden ffn")
        return [stacked, apart] if "stacked" in self.variants else [apart, stacked]

    def _gpt_oss_experts(self, part: Part) -> list[Place]:
        """The inputs come first, and the gate's columns alternate with the other's."""
        is_down = part.role == "expert_down"
        name = "mlp.experts.down_proj" if is_down else "mlp.experts.gate_up_proj"
        outputs, inputs = ("hidden", "ffn") if is_down else ("(ffn (1 + 1))", "hidden")
        branch = gate_or_up(part)
        if part.is_bias:
            return [Place(f"{name}_bias", f"expert {outputs}", branch)]
        # torchtitan before 0.4 exports plain weights under the names of the packed ones.
        exported = Place(f"{name}_blocks", f"expert {outputs} {inputs}", branch)
        return [Place(name, f"expert {inputs} {outputs}", branch), exported]
