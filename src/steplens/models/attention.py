"""Softmax attention: full, windowed, chunked, sparse, latent and compressed."""

from dataclasses import dataclass

from steplens.core.errors import SteplensError
from steplens.models.blocks import Block
from steplens.models.ops import (
    Cache,
    Matmul,
    ModelOp,
    PassShape,
    Pointwise,
    Scores,
    Weight,
    gating,
    linear,
    norm,
    vector,
)


def _mean_keys(shape: PassShape, limit: float) -> float:
    """Return the mean number of keys under a causal mask, when no query sees over `limit`."""

    def area(length: float) -> float:
        return length**2 / 2 - max(length - limit, 0) ** 2 / 2

    return (area(shape.context) - area(shape.cached)) / shape.tokens


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Makes attention sparse: it scores all keys cheaply, and each query gets the best `top_k`."""

    heads: int
    head_dim: int
    top_k: int
    pool: int = 1
    """It keeps one key for this many tokens."""
    weighted: bool = True
    """Its heads are summed with learned weights."""
    reused: bool = False
    """It has no weights, and takes the choice of an earlier layer."""

    def ops(self, hidden: int, query_inputs: int, shape: PassShape) -> list[ModelOp]:
        if self.reused:
            return []
        key = Weight("index_k", self.head_dim, hidden)
        mix = Weight("index_weights", self.heads * self.weighted, hidden)
        keys = shape.context / self.pool
        rows = shape.rows / shape.batch
        return [
            linear(shape, Weight("index_q", self.heads * self.head_dim, query_inputs)),
            linear(shape, key, mix),
            norm(shape.rows, self.head_dim, vector("index_norm", 2 * self.head_dim)),
            Matmul("index_scores", shape.batch, rows * self.heads, keys, self.head_dim),
            Pointwise("top_k", shape.rows, keys, 1),
        ]

    def cache(self) -> list[Cache]:
        return [] if self.reused else [Cache(self.head_dim / self.pool)]


@dataclass(frozen=True, kw_only=True)
class SoftmaxAttention(Block):
    """The heads and the mask, which all kinds have."""

    heads: int
    head_dim: int
    window: int = 0
    """If set, a token sees only this many of the latest."""
    chunk: int = 0
    """If set, a token sees only its own chunk of this length."""
    indexer: Indexer | None = None
    causal: bool = True
    sinks: bool = False
    capped: bool = False
    gate: int = 0
    """The width of a gate on the output: one for each head, or for each element."""

    def __post_init__(self) -> None:
        self._require("heads", "head_dim")

    @property
    def split_heads(self) -> int:
        return self.heads

    def _scores(self, shape: PassShape, kv_heads: int, qk_dim: int, v_dim: int) -> Scores:
        top_k = self.indexer.top_k if self.indexer else 0
        keys = min(size for size in (shape.context, self.window, self.chunk, top_k) if size)
        attended = _mean_keys(shape, keys) if self.causal else keys
        if self.chunk and shape.context > self.chunk:
            attended = self.chunk / 2
        return Scores(
            name="attention",
            batch=shape.batch,
            heads=self.heads // shape.tp,
            kv_heads=max(kv_heads // shape.tp, 1),
            queries=shape.rows / shape.batch,
            keys=keys,
            attended=attended,
            qk_dim=qk_dim,
            v_dim=v_dim,
            causal=self.causal,
            weights=(vector("sinks", self.heads),) if self.sinks else (),
            capped=self.capped,
        )

    def _output(self, hidden: int, width: int, bias: bool, shape: PassShape) -> list[ModelOp]:
        out = linear(shape, Weight("o", hidden, width, "row", bias), saves=bool(self.gate))
        return [gating(shape, width / shape.tp), out] if self.gate else [out]

    def _caches(self, per_token: float) -> list[Cache]:
        index = self.indexer.cache() if self.indexer else []
        return [Cache(per_token, self.window or self.chunk), *index]


@dataclass(frozen=True, kw_only=True)
class Attention(SoftmaxAttention):
    """Multi-head, grouped-query or multi-query attention."""

    kv_heads: int
    v_dim: int = 0
    """The width of a value, if it is not `head_dim`."""
    rotary: bool = True
    bias: bool = False
    out_bias: bool = False
    qk_norm: int = 0
    """The parameters of the norms on queries and keys."""
    shares_kv: bool = False
    """It reads the keys and values of an earlier layer."""
    keys_are_values: bool = False
    joined: bool = False
    """Queries, keys and values come from one matrix."""
    differential: bool = False
    """Attention runs twice, once on each half of the values, for a difference of two maps."""

    def __post_init__(self) -> None:
        self._require("heads", "kv_heads", "head_dim")
        if self.heads % self.kv_heads:
            raise SteplensError(f"kv_heads is {self.kv_heads}; it must divide {self.heads} heads")

    def ops(self, hidden: int, shape: PassShape) -> list[ModelOp]:
        v_dim = self.v_dim or self.head_dim
        weights = [Weight("q", self.heads * self.head_dim, hidden, "column", self.bias)]
        for role, width in (("k", self.head_dim), ("v", 0 if self.keys_are_values else v_dim)):
            outputs = 0 if self.shares_kv else self.kv_heads * width
            weight = Weight(role, outputs, hidden, "column", self.bias, 0, self.kv_heads)
            weights.append(weight._replace(joined=self.joined))
        gate = Weight("attention_gate", self.gate, hidden, "column")
        scores = self._scores(shape, self.kv_heads, self.head_dim, v_dim)
        width = (scores.heads + scores.kv_heads) * self.head_dim
        ops: list[ModelOp] = [linear(shape, *weights, gate)]
        if self.qk_norm:
            ops.append(norm(shape.rows, width, vector("qk_norm", self.qk_norm), name="qk_norm"))
        if self.rotary:
            ops.append(Pointwise("rotation", shape.rows, width))
        if self.indexer:
            ops += self.indexer.ops(hidden, hidden, shape)
        ops += [scores] * (1 + self.differential)
        return ops + self._output(hidden, self.heads * v_dim, self.out_bias, shape)

    def cache(self, hidden: int, tp: int) -> list[Cache]:
        width = self.head_dim + (self.v_dim or self.head_dim)
        return [] if self.shares_kv else self._caches(max(self.kv_heads // tp, 1) * width)


@dataclass(frozen=True, kw_only=True)
class LatentAttention(SoftmaxAttention):
    """DeepSeek's attention, whose keys and values come from one narrow vector for each token."""

    kv_rank: int
    v_dim: int
    rope_dim: int = 0
    """What queries and keys have beyond `head_dim`."""
    q_rank: int = 0
    bias: bool = False

    def __post_init__(self) -> None:
        self._require("heads", "head_dim", "kv_rank", "v_dim")

    def ops(self, hidden: int, shape: PassShape) -> list[ModelOp]:
        qk_dim = self.head_dim + self.rope_dim
        latent = self.kv_rank + self.rope_dim
        ranks = self.q_rank + self.kv_rank
        role = "q_b" if self.q_rank else "q"
        query = Weight(role, self.heads * qk_dim, self.q_rank or hidden, "column")
        expand = Weight("kv_b", self.heads * (self.head_dim + self.v_dim), self.kv_rank, "column")
        if shape.cached:
            # Engines fold `kv_b` into queries and outputs, so all heads read the latent itself.
            scores = self._scores(shape, 1, latent, self.kv_rank)
        else:
            scores = self._scores(shape, self.heads, qk_dim, self.v_dim)
        if self.indexer:
            scores = scores._replace(gathered=scores.attended * latent)
        return [
            linear(
                shape,
                Weight("q_a", self.q_rank, hidden, bias=self.bias),
                Weight("kv_a", latent, hidden, bias=self.bias),
                Weight("attention_gate", self.gate, hidden, "column"),
            ),
            norm(shape.rows, ranks, vector("latent_norm", ranks), name="qk_norm"),
            linear(shape, query, saves=bool(self.q_rank)),
            linear(shape, expand, saves=True),
            Pointwise("rotation", shape.rows, 2 * scores.heads * qk_dim),
            *(self.indexer.ops(hidden, query.inputs, shape) if self.indexer else ()),
            scores,
            *self._output(hidden, self.heads * self.v_dim, self.bias, shape),
        ]

    def cache(self, hidden: int, tp: int) -> list[Cache]:
        return self._caches(self.kv_rank + self.rope_dim)


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(SoftmaxAttention):
    """DeepSeek-V4's attention: a short window, and beyond it one entry for `pool` tokens.

    All heads read the same entries, which serve as both key and value.
    """

    q_rank: int
    out_groups: int
    out_rank: int
    pool: int = 0

    def __post_init__(self) -> None:
        self._require("heads", "head_dim", "q_rank", "out_groups", "out_rank", "window")

    @property
    def split_heads(self) -> int:
        return self.out_groups

    def ops(self, hidden: int, shape: PassShape) -> list[ModelOp]:
        width = self.heads * self.head_dim
        inner = self.out_groups * self.out_rank
        ranks = self.q_rank + self.head_dim
        scores = self._scores(shape, 1, self.head_dim, self.head_dim)
        ops: list[ModelOp] = [
            linear(shape, Weight("q_a", self.q_rank, hidden), Weight("kv", self.head_dim, hidden)),
            norm(shape.rows, ranks, vector("latent_norm", ranks), name="qk_norm"),
            linear(shape, Weight("q_b", width, self.q_rank, "column"), saves=True),
            Pointwise("rotation", shape.rows, (scores.heads + 1) * self.head_dim),
        ]
        if self.pool:
            # Beside an indexer, pools overlap by half, so each token is projected twice.
            ops += self._compressor("compress", self.head_dim, hidden, shape)
            reach = min(shape.context, self.indexer.top_k * self.pool if self.indexer else 2**62)
            scores = scores._replace(
                keys=scores.keys + reach // self.pool,
                attended=scores.attended + _mean_keys(shape, reach) / self.pool,
            )
        if self.indexer:
            scores = scores._replace(gathered=scores.attended * self.head_dim)
            ops += self.indexer.ops(hidden, self.q_rank, shape)
            ops += self._compressor("index", self.indexer.head_dim, hidden, shape, has=1)
        return [
            *ops,
            scores,
            linear(shape, Weight("o_a", inner, width // self.out_groups, "column")),
            linear(shape, Weight("o", hidden, inner, "row"), saves=True),
        ]

    def _compressor(
        self, role: str, head_dim: int, hidden: int, shape: PassShape, has: int = 0
    ) -> list[ModelOp]:
        """Pool entries with a learned gate. The caller already `has` that many projections."""
        width = head_dim * (2 if self.indexer else 1)
        entries = Weight(f"{role}_kv", width - has * head_dim, hidden)
        positions = vector(f"{role}_positions", self.pool * width + (1 - 2 * has) * head_dim)
        gate = Weight(f"{role}_gate", width, hidden)
        return [linear(shape, entries, gate), gating(shape, width, positions)]

    def cache(self, hidden: int, tp: int) -> list[Cache]:
        pooled = [Cache(self.head_dim / self.pool)] if self.pool else []
        return self._caches(self.head_dim) + pooled
