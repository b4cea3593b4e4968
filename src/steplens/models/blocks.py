"""What every block of a layer can do, and the blocks that work on each token by itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from steplens.core.errors import SteplensError, check_counts
from steplens.models.ops import (
    Cache,
    Exchange,
    Matmul,
    ModelOp,
    PassShape,
    Pointwise,
    Weight,
    linear,
    plain_ops,
)


class Block(ABC):
    """A part of a layer. Its weights, FLOPs and saved activations all follow from its ops."""

    @abstractmethod
    def ops(self, hidden: int, shape: PassShape) -> list[ModelOp]:
        """List the ops of a forward pass on one device, without the norm and the residual."""

    def cache(self, hidden: int, tp: int) -> list[Cache]:
        return []

    @property
    def split_heads(self) -> int:
        """The number that tensor parallelism must divide, or 0 if any will do."""
        return 0

    def _require(self, *names: str) -> None:
        check_counts(**{name: getattr(self, name) for name in names})


@dataclass(frozen=True, kw_only=True)
class MLP(Block):
    width: int
    gated: bool = True
    bias: bool = False
    activation: str = "silu"
    joined: bool = False
    """The gate and the other input come from one matrix."""

    def __post_init__(self) -> None:
        self._require("width")

    def ops(self, hidden: int, shape: PassShape) -> list[ModelOp]:
        return self.named_ops("", hidden, shape)

    def named_ops(self, prefix: str, hidden: int, shape: PassShape) -> list[ModelOp]:
        """List its ops, with `prefix` before the role of each weight."""
        roles = ("gate", "up") if self.gated else ("up",)
        ups = [Weight(prefix + role, self.width, hidden, "column", self.bias) for role in roles]
        ups[-1] = ups[-1]._replace(joined=self.joined and self.gated)
        width = self.width / shape.tp
        name = "gated_activation" if self.gated else f"activation_{self.activation}"
        saved = len(roles) * shape.rows * width
        return [
            linear(shape, *ups),
            Pointwise(name, shape.rows, width, len(roles) + 1, saved=saved),
            linear(
                shape, Weight(prefix + "down", hidden, self.width, "row", self.bias), saves=True
            ),
        ]


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """A mixture of experts. Routing is taken to be even."""

    count: int
    active: int
    width: int
    shared_width: int = 0
    """The width of the experts that every token passes, together."""
    shared_gate: bool = False
    gated: bool = True
    bias: bool = False
    activation: str = "silu"
    latent: int = 0
    """If set, tokens are projected to this width before they are routed."""
    identities: int = 0
    """Further choices of the router, which return the token as it is."""
    groups: int = 0
    active_groups: int = 0
    """If set, a token's experts all lie in this many of the groups, as in DeepSeek-V3."""

    def __post_init__(self) -> None:
        self._require("count", "active", "width")
        if self.active > self.count + self.identities:
            raise SteplensError(f"active is {self.active}; it cannot exceed {self.count} experts")

    def ops(self, hidden: int, shape: PassShape) -> list[ModelOp]:
        router = Weight("router", self.count + self.identities, hidden, bias=self.bias)
        gate = Weight("shared_router", int(self.shared_gate), hidden)
        ops: list[ModelOp] = [linear(shape, router, gate, exact=True)]
        if self.shared_width:
            ops += self._mlp(self.shared_width).named_ops("shared_", hidden, shape)
        if not self.latent:
            return ops + self._routed(hidden, shape)
        down = linear(shape, Weight("latent_down", self.latent, hidden))
        up = linear(shape, Weight("latent_up", hidden, self.latent), saves=True)
        return [*ops, down, *self._routed(self.latent, shape), up]

    def _mlp(self, width: int) -> MLP:
        return MLP(width=width, gated=self.gated, bias=self.bias, activation=self.activation)

    def _routed(self, hidden: int, shape: PassShape) -> list[ModelOp]:
        share = self.active / (self.count + self.identities)
        # Tensor-parallel ranks that hold different experts share out their tokens.
        own = (shape.expert_tp or shape.tp) / shape.tp
        copies = share * self.count * own
        rows = shape.rows * copies
        # A few tokens, as in decode, leave some experts with none.
        busy = 1 - (1 - share) ** (shape.rows * shape.ep * own)
        experts = max(round(self.count // shape.ep * busy), 1)
        cut = shape._replace(tp=shape.expert_tp or shape.tp)
        up, activation, down = self._mlp(self.width).named_ops("expert_", hidden, cut)
        assert isinstance(activation, Pointwise)

        def grouped(op: ModelOp) -> Matmul:
            assert isinstance(op, Matmul)
            weights = tuple(weight._replace(experts=self.count) for weight in op.weights)
            return op._replace(batch=experts, m=rows / experts, weights=weights, saved=rows * op.k)

        dispatch = Exchange("dispatch", rows * hidden, self.active)
        if 0 < self.active_groups < self.groups:
            dispatch = dispatch._replace(groups=self.groups, active_groups=self.active_groups)
        return [
            Pointwise("permute", rows, hidden, 2.5),
            dispatch,
            grouped(up),
            activation._replace(rows=rows, saved=activation.saved * copies),
            grouped(down),
            dispatch._replace(name="combine"),
            Pointwise("unpermute", rows, hidden, 2.5, saved=rows * hidden),
        ]


@dataclass(frozen=True)
class Projections(Block):
    """Small weights beside the main blocks, such as those that mix several residual streams."""

    weights: tuple[Weight, ...]

    def ops(self, hidden: int, shape: PassShape) -> list[ModelOp]:
        return plain_ops(shape, self.weights)
