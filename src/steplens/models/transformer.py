"""The shape of a transformer."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from steplens.core.errors import SteplensError, check_counts, check_type
from steplens.models.hugging_face import read_shape


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The sizes of a transformer's layers.

    Counts of parameters leave out biases, norms and position tables: under 0.1% of an LLM.
    """

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    gated: bool = True
    tied: bool = False
    causal: bool = True
    lm_head: bool = True
    """False for an encoder under a classifier, which costs next to nothing."""
    activation: str = "silu"
    window: int | None = None
    """The most tokens that any layer attends to."""
    max_seq_len: int | None = None
    experts: int = 0
    active_experts: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    """The width of the experts that every token passes."""
    dense_layers: int = 0
    """In a mixture of experts, the number of layers that have no experts."""
    q_rank: int = 0
    kv_rank: int = 0
    """This and `q_rank` are the widths of latent attention."""
    rope_dim: int = 0
    """Under latent attention, what queries and keys have beyond `head_dim`."""

    def __post_init__(self) -> None:
        sizes = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
        expert_sizes = ("experts", "active_experts", "expert_ffn") if self.experts else ()
        check_counts(**{name: getattr(self, name) for name in (*sizes, *expert_sizes)})
        rest = ("shared_ffn", "dense_layers", "q_rank", "kv_rank", "rope_dim")
        check_counts(0, **{name: getattr(self, name) for name in rest})
        if self.heads % self.kv_heads:
            raise SteplensError(f"kv_heads is {self.kv_heads}; it must divide {self.heads} heads")
        for part, whole in (("active_experts", "experts"), ("dense_layers", "layers")):
            if getattr(self, part) > getattr(self, whole):
                raise SteplensError(f"{part} is {getattr(self, part)}; it cannot exceed {whole}")

    @classmethod
    def from_config(cls, config: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """Read a Hugging Face `config.json`, the folder that has it, or its contents."""
        check_type("config", config, str | os.PathLike | Mapping, "pass the path of a config.json")
        try:
            return cls(**read_shape(config))
        except SteplensError as error:
            where = "the config" if isinstance(config, Mapping) else os.fspath(config)
            raise SteplensError(f"{where}: {error}") from None

    @property
    def parameters(self) -> int:
        embeddings = 2 if self.lm_head and not self.tied else 1
        layers = self.layers * (self._dense_per_layer() + self._experts_per_layer())
        return round(layers + embeddings * self.vocab * self.hidden)

    @property
    def active_parameters(self) -> int:
        """The number of parameters that one token uses."""
        unused = 1 - self.active_experts / self.experts if self.experts else 0
        return self.parameters - round(self.layers * self._experts_per_layer() * unused)

    def flops_per_token(self, seq_len: int) -> float:
        """Count both passes, without recomputation. As in PaLM, a causal mask saves nothing."""
        used = self._experts_per_layer() * self.active_experts / (self.experts or 1)
        weights = self.layers * (self._dense_per_layer() + used)
        scores = self.layers * self.heads * (2 * self.head_dim + self.rope_dim)
        keys = min(seq_len, self.window or seq_len)
        return 6 * (weights + self.lm_head * self.vocab * self.hidden + scores * keys)

    def _sparse_share(self) -> float:
        return 1 - self.dense_layers / self.layers if self.experts else 0

    def _heads(self, tp: int) -> tuple[int, int]:
        """Return the query and key-value heads on one of `tp` ranks, which may share the latter."""
        return self.heads // tp, max(self.kv_heads // tp, 1)

    def _projections(self, tp: int = 1) -> list[tuple[int, int]]:
        """Return the input and output widths of attention's matrices on one of `tp` ranks."""
        heads, kv_heads = self._heads(tp)
        out = (heads * self.head_dim, self.hidden)
        if not self.kv_rank:
            return [(self.hidden, (heads + 2 * kv_heads) * self.head_dim), out]
        queries = (self.q_rank or self.hidden, heads * (self.head_dim + self.rope_dim))
        latent = (self.hidden, self.q_rank + self.kv_rank + self.rope_dim)
        return [latent, queries, (self.kv_rank, 2 * heads * self.head_dim), out]

    def _dense_per_layer(self, tp: int = 1) -> float:
        """Count the parameters outside routed experts, as the mean over the layers."""
        sparse = self._sparse_share()
        width = ((1 - sparse) * self.ffn + sparse * self.shared_ffn) / tp
        attention = sum(inputs * outputs for inputs, outputs in self._projections(tp))
        return attention + self.hidden * ((2 + self.gated) * width + sparse * self.experts)

    def _experts_per_layer(self) -> float:
        per_expert = (2 + self.gated) * self.hidden * self.expert_ffn
        return self._sparse_share() * self.experts * per_expert
