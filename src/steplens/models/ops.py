"""The weights and ops in which every block describes itself. Sizes are in elements, not bytes."""

from typing import Literal, NamedTuple

Split = Literal["column", "row"]
WeightKind = Literal["matrix", "table", "vector", "idle"]


class Weight(NamedTuple):
    """One tensor of parameters, as [outputs, inputs], with its bias."""

    role: str
    """Such as `q`, `k`, `v`, `o`, `gate`, `up`, `down`, `router`, `expert_up` or `shared_up`."""
    outputs: int
    inputs: int = 1
    split: Split | None = None
    """Tensor parallelism cuts the outputs of a `column` and the inputs of a `row`."""
    bias: bool = False
    experts: int = 0
    """If routed, the number of such tensors. Expert parallelism deals them out."""
    max_shards: int = 0
    """If set, tensor-parallel ranks beyond this many hold copies, as of key-value heads."""
    kind: WeightKind = "matrix"
    """A `table` is looked up, a `vector` is applied elementwise, and text skips what is `idle`."""
    joined: bool = False
    """The model's code keeps it in one matrix with the weight before it, as in a fused qkv."""

    @property
    def parameters(self) -> int:
        return self.outputs * (self.inputs + self.bias) * (self.experts or 1)

    def shards(self, tp: int) -> int:
        """Return how many different pieces `tp` ranks hold."""
        return min(tp, self.max_shards or tp) if self.split else 1

    def local_shape(self, tp: int) -> tuple[float, float]:
        """Return the outputs and inputs on one of `tp` ranks."""
        if self.split == "row":
            return self.outputs, self.inputs / self.shards(tp)
        return self.outputs / self.shards(tp), self.inputs


def vector(role: str, size: int) -> Weight:
    return Weight(role, size, kind="vector")


class PassShape(NamedTuple):
    """What one forward pass is given, and how many devices share it."""

    batch: int = 1
    tokens: int = 1
    """The new tokens of each sequence: all of them in training and prefill, and 1 in decode."""
    cached: int = 0
    """The earlier tokens of each sequence, which are in the cache."""
    tp: int = 1
    ep: int = 1
    cp: int = 1
    sequence_parallel: bool = False
    expert_tp: int = 0
    """If set, an expert is cut over this many ranks in place of `tp`."""

    @property
    def rows(self) -> int:
        """The tokens on one device."""
        return self.batch * self.tokens // self.cp

    @property
    def residual_rows(self) -> float:
        """The tokens on one device between blocks."""
        return self.rows / (self.tp if self.sequence_parallel else 1)

    @property
    def context(self) -> int:
        return self.cached + self.tokens


class Matmul(NamedTuple):
    """`batch` products of [m, k] and [k, n]. Weights that read one input are one product."""

    name: str
    batch: float
    m: float
    n: float
    k: float
    weights: tuple[Weight, ...] = ()
    saved: float = 0
    """In any op, the elements that it keeps for the backward pass and no earlier op keeps."""
    quantizable: bool = False
    """It is a linear layer of a block, which may run in 8 bits or fewer."""

    @property
    def flops(self) -> float:
        return 2 * self.batch * self.m * self.n * self.k


class Scores(NamedTuple):
    """Softmax attention proper, from queries, keys and values to its output."""

    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: float
    keys: float
    """The most keys that one query sees."""
    attended: float
    """The mean number that a query sees, with the causal mask."""
    qk_dim: int
    v_dim: int
    causal: bool = True
    weights: tuple[Weight, ...] = ()
    """Its sinks, if it has any."""
    capped: bool = False
    """The scores pass through a tanh."""
    gathered: float = 0
    """In sparse attention, the elements of keys and values that one query has picked out."""

    @property
    def flops(self) -> float:
        """As in PaLM and in PyTorch's counter, a causal mask saves nothing."""
        return 2 * self.batch * self.heads * self.queries * self.keys * (self.qk_dim + self.v_dim)

    @property
    def saved(self) -> float:
        """Queries, keys, values and the output. A fused kernel keeps no scores."""
        return self.batch * self.queries * (self.heads + self.kv_heads) * (self.qk_dim + self.v_dim)


class Pointwise(NamedTuple):
    """An op that memory bounds: a norm, rotation, activation, sort, short convolution or scan."""

    name: str
    rows: float
    width: float
    passes: float = 2
    """How many times one fused kernel reads or writes [rows, width]."""
    weights: tuple[Weight, ...] = ()
    saved: float = 0
    flops: float = 0


class Exchange(NamedTuple):
    """Where devices trade activations, if the block is split over several.

    `gather` and `reduce` open and close a tensor-parallel block. `dispatch` and `combine` take
    tokens to their experts and back.
    """

    name: Literal["gather", "reduce", "dispatch", "combine"]
    elements: float
    """The size of the tensor, when it is whole over the tensor-parallel ranks."""
    copies: int = 1
    """The number of experts that each token goes to."""
    saved: float = 0
    """After a `gather`, the block's input when whole."""
    weights: tuple[Weight, ...] = ()
    flops: float = 0
    groups: int = 1
    active_groups: int = 1
    """A token's experts all lie in this many of `groups` runs of neighbouring experts."""


ModelOp = Matmul | Scores | Pointwise | Exchange


class Cache(NamedTuple):
    """The elements that a block keeps for one request between decode steps, on one device."""

    per_token: float = 0
    max_tokens: int = 0
    """If set, it keeps only this many of the latest tokens."""
    state: float = 0
    """A recurrent or convolution state, whatever the length."""


def linear(shape: PassShape, *weights: Weight, saves: bool = False, exact: bool = False) -> Matmul:
    """Multiply each token by `weights`, which read one input. An `exact` one is not quantized."""
    weights = tuple(weight for weight in weights if weight.outputs)
    sizes = [weight.local_shape(shape.tp) for weight in weights]
    outputs = sum(outputs for outputs, _ in sizes)
    inputs = sizes[0][1]
    name = "_".join(weight.role for weight in weights)
    saved = shape.rows * inputs if saves else 0
    return Matmul(name, 1, shape.rows, outputs, inputs, weights, saved, not exact)


def norm(rows: float, width: float, *weights: Weight, name: str = "rmsnorm") -> Pointwise:
    return Pointwise(name, rows, width, 2, weights, saved=rows * width)


def convolution(shape: PassShape, channels: int, kernel: int, bias: bool = False) -> Pointwise:
    """A short causal convolution of each channel by itself."""
    weight = Weight("conv", channels, kernel, "column", bias, kind="vector")
    size = shape.rows * channels / shape.tp
    width = channels / shape.tp
    return Pointwise("convolution", shape.rows, width, 2, (weight,), size, 2 * size * kernel)


def gating(shape: PassShape, width: float, *weights: Weight) -> Pointwise:
    """The product of two tensors, each [rows, width], of which one passes a nonlinearity."""
    return Pointwise("gating", shape.rows, width, 3, weights, saved=2 * shape.rows * width)


def plain_ops(shape: PassShape, weights: tuple[Weight, ...]) -> list[ModelOp]:
    """Apply each of some loose weights to every token, as its kind says."""
    ops: list[ModelOp] = []
    for weight in weights:
        if weight.kind == "matrix":
            ops.append(linear(shape, weight, exact=True))
        else:
            rows = shape.residual_rows if weight.kind == "table" else 0
            ops.append(Pointwise("embedding", rows, weight.inputs, 2, (weight,)))
    return ops
