"""A model as a list of typed layers, and all that follows from it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import gcd

from steplens.core.errors import check_counts
from steplens.core.versions import Self
from steplens.models.attention import Attention
from steplens.models.blocks import Block, Experts
from steplens.models.hugging_face import ConfigSource, read_model
from steplens.models.layer import Layer, norm_op
from steplens.models.ops import Exchange, ModelOp, PassShape, Pointwise, Weight, linear, plain_ops


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What a language model is made of. Read one with `from_config`."""

    hidden: int
    vocab: int
    layers: tuple[Layer, ...]
    tied: bool = False
    lm_head: bool = True
    """False for an encoder under a classifier, which costs next to nothing."""
    embedding_width: int = 0
    """The width of the embedding and of the output layer, if it is not `hidden`."""
    inputs: tuple[Weight, ...] = ()
    """Further weights before the first layer, such as a table of positions."""
    outputs: tuple[Weight, ...] = ()
    """Further weights after the last."""
    mtp_layers: tuple[Layer, ...] = ()
    """One for each further token that it can predict. Only `with_mtp` counts them."""
    predictions: int = 1
    """How many times the output layer runs."""
    towers: tuple["ModelSpec", ...] = ()
    """Encoders of images or sound. Their weights count, and text does not pass through them."""
    omitted: tuple[str, ...] = ()
    """The parts of the config that no figure includes."""
    max_seq_len: int | None = None
    caps_logits: bool = False
    """The logits pass through a tanh, as in Gemma."""

    def __post_init__(self) -> None:
        check_counts(hidden=self.hidden, layers=len(self.layers))
        check_counts(int(self.lm_head), vocab=self.vocab)

    def __hash__(self) -> int:
        return hash((self.hidden, self.vocab, len(self.layers)))

    def __repr__(self) -> str:
        return f"ModelSpec({len(self.layers)} layers, {self.parameters:,} parameters)"

    @classmethod
    def from_config(cls, config: ConfigSource) -> Self:
        """Read a Hugging Face `config.json`, the folder that has it, or its contents."""
        return read_model(config, cls)

    def with_mtp(self) -> Self:
        """Return the model as it is trained with multi-token prediction."""
        predictions = self.predictions + len(self.mtp_layers)
        layers = self.layers + self.mtp_layers
        return replace(self, layers=layers, mtp_layers=(), predictions=predictions)

    @cached_property
    def layer_counts(self) -> Counter[Layer]:
        """The distinct layers, with how often each occurs."""
        return Counter(self.layers)

    def blocks(self) -> Iterator[Block]:
        """Yield the blocks of the distinct layers."""
        return (block for layer in self.layer_counts for block in layer.blocks)

    @cached_property
    def heads(self) -> int:
        """The largest tensor-parallel degree. The others divide it."""
        return gcd(*(block.split_heads for block in self.blocks())) or 1

    @cached_property
    def kv_heads(self) -> set[int]:
        """Each of these must divide the tensor-parallel degree, or be divided by it."""
        return {block.kv_heads for block in self.blocks() if isinstance(block, Attention)}

    @cached_property
    def experts(self) -> int:
        """The largest expert-parallel degree, or 0 for a dense model."""
        return gcd(*(block.count for block in self.blocks() if isinstance(block, Experts)))

    @property
    def embedding(self) -> Weight:
        width = self.embedding_width or self.hidden
        return Weight("embedding", self.vocab, width, "column", kind="table")

    def input_ops(self, shape: PassShape) -> list[ModelOp]:
        """List the ops before the first layer."""
        table = self.embedding
        lookup = Pointwise("embedding", shape.residual_rows, table.inputs, 2, (table,))
        reduce = Exchange("reduce", shape.rows * table.inputs)
        return [lookup, reduce, *plain_ops(shape, self.inputs)]

    def output_ops(self, shape: PassShape) -> list[ModelOp]:
        """List the ops after the last layer, up to the logits. A tied weight is listed again."""
        ops = [norm_op(self.layers[-1].norm, self.hidden, shape), *plain_ops(shape, self.outputs)]
        if not self.lm_head:
            return ops
        head = self.embedding._replace(role="lm_head", kind="matrix")
        ops += [Exchange("gather", shape.rows * head.inputs), linear(shape, head, exact=True)]
        width = self.vocab / shape.tp
        cap = Pointwise("soft_cap", shape.rows, width, saved=shape.rows * width)
        return [*ops, cap] if self.caps_logits else ops

    @cached_property
    def input_weights(self) -> tuple[Weight, ...]:
        """The weights before the first layer, with each tower as one."""
        towers = (Weight("tower", tower.parameters, kind="idle") for tower in self.towers)
        return (*(w for op in self.input_ops(PassShape()) for w in op.weights), *towers)

    @cached_property
    def output_weights(self) -> tuple[Weight, ...]:
        """The weights after the last layer, without a tied one."""
        weights = (weight for op in self.output_ops(PassShape()) for weight in op.weights)
        return tuple(weight for weight in weights if weight.role != "lm_head" or not self.tied)

    def weights(self) -> Iterator[tuple[int | None, Weight]]:
        """Yield every weight once, with the index of its layer if it is in one."""
        yield from ((None, weight) for weight in self.input_weights)
        for index, layer in enumerate(self.layers):
            yield from ((index, weight) for weight in layer.weights)
        yield from ((None, weight) for weight in self.output_weights)

    @cached_property
    def parameters(self) -> int:
        return sum(weight.parameters for _, weight in self.weights())

    @cached_property
    def active_parameters(self) -> int:
        """The parameters without the experts that a token skips, and without towers."""
        skipped = sum(n * layer.skipped_parameters for layer, n in self.layer_counts.items())
        idle = sum(weight.parameters for _, weight in self.weights() if weight.kind == "idle")
        return self.parameters - round(skipped) - idle

    def forward_flops(self, shape: PassShape) -> float:
        """Count the FLOPs of matmuls, attention and convolutions on one device."""
        parts = [(layer.ops(shape), count) for layer, count in self.layer_counts.items()]
        parts += [(self.input_ops(shape), 1), (self.output_ops(shape), self.predictions)]
        return sum(count * op.flops for ops, count in parts for op in ops)

    def flops_per_token(self, seq_len: int) -> float:
        """Count both passes, without recomputation. As in PaLM, a causal mask saves nothing."""
        return _flops_per_token(self, seq_len)

    def cache_bytes(
        self, context: int, tp: int = 1, itemsize: float = 2, state_itemsize: float = 4
    ) -> float:
        """Return what one request of `context` tokens keeps on one device between decode steps."""
        total = 0.0
        for layer, count in self.layer_counts.items():
            for cache in layer.cache(tp):
                tokens = min(context, cache.max_tokens or context)
                total += count * (
                    cache.per_token * tokens * itemsize + cache.state * state_itemsize
                )
        return total


@lru_cache(maxsize=16)
def _flops_per_token(model: ModelSpec, seq_len: int) -> float:
    return 3 * model.forward_flops(PassShape(tokens=seq_len)) / seq_len
