"""One layer: blocks in a row, with the norms, exchanges and residual sums around them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from steplens.models.blocks import Block, Experts, Projections
from steplens.models.ops import Cache, Exchange, ModelOp, PassShape, Pointwise, Weight, norm, vector


class Norm(NamedTuple):
    name: str = "rmsnorm"
    """`rmsnorm` or `layernorm`."""
    vectors: int = 1
    """0 without parameters, 1 with a scale, and 2 with a bias as well."""


RMS_NORM = Norm()


def norm_op(kind: Norm, hidden: int, shape: PassShape) -> ModelOp:
    return norm(shape.residual_rows, hidden, vector("norm", kind.vectors * hidden), name=kind.name)


@dataclass(frozen=True, kw_only=True)
class Layer:
    hidden: int
    blocks: tuple[Block, ...]
    norm: Norm = RMS_NORM
    norms: int | None = None
    """How many norms it has, if not one for each block."""
    streams: int = 1
    """The residual streams that each block reads and writes, under hyper-connections."""

    def ops(self, shape: PassShape) -> list[ModelOp]:
        """List the ops of a forward pass on one device, in order."""
        main = [block for block in self.blocks if not isinstance(block, Projections)]
        norms = [norm_op(self.norm, self.hidden, shape)]
        norms *= len(main) if self.norms is None else self.norms
        size = shape.rows * self.hidden
        residual = Pointwise("residual", shape.residual_rows, self.hidden, 3)
        if self.streams > 1:
            # The streams are summed for the block, then mixed with each other and its output.
            saved = (self.streams + 1) * shape.residual_rows * self.hidden
            residual = residual._replace(passes=3 * self.streams + 2, saved=saved)
        ops: list[ModelOp] = []
        for block in self.blocks:
            body = block.ops(self.hidden, shape)
            if isinstance(block, Projections):
                ops += body
                continue
            ops += [norms.pop()] if norms else []
            ops += [Exchange("gather", size, saved=size), *body, Exchange("reduce", size), residual]
        return ops + norms

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        weights = (weight for op in self.ops(PassShape()) for weight in op.weights)
        return tuple(weight for weight in weights if weight.parameters)

    @property
    def skipped_parameters(self) -> float:
        """The parameters of the experts that one token does not pass."""
        skipped = 0.0
        for block in self.blocks:
            if isinstance(block, Experts):
                weights = (w for op in block.ops(self.hidden, PassShape()) for w in op.weights)
                routed = sum(weight.parameters for weight in weights if weight.experts)
                skipped += routed * (1 - block.active / (block.count + block.identities))
        return skipped

    def cache(self, tp: int = 1) -> list[Cache]:
        return [cache for block in self.blocks for cache in block.cache(self.hidden, tp)]
