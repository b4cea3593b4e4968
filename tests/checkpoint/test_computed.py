"""Any strided view of a computed tensor is what NumPy makes of the whole result."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from steplens.checkpoint._computed import Recipe
from steplens.checkpoint._pieces import Box
from tests.checkpoint.samples import numbered

WHOLE = numbered(4, 6, 10)


@dataclass(frozen=True, eq=False, kw_only=True)
class Known(Recipe):
    asked: list = field(default_factory=list)

    def settings(self):
        return None

    def compute(self, box, read):
        self.asked.append(box.size)
        return WHOLE[box.within(Box.whole(self.shape))]


@pytest.mark.parametrize("max_elements", [1, 7, 50, 1000])
@pytest.mark.parametrize(
    "view",
    [
        WHOLE,
        WHOLE.transpose(2, 0, 1)[3:9, 1:],
        WHOLE[1:, 2, 1::3],
        WHOLE.reshape(24, 10)[5:19, 2:7],
        WHOLE.reshape(-1)[17:201:2],
        WHOLE.reshape(4, 3, 2, 10).swapaxes(1, 2),
        WHOLE.reshape(16, 15).T,
        WHOLE[2, 3, 4, ...],
    ],
)
def test_a_view_is_computed_in_bounded_parts(view, max_elements):
    recipe = Known(name="w", shape=WHOLE.shape, dtype="float32", inputs=())
    (piece,) = recipe.tensor(("w",)).pieces
    offset = view.ctypes.data - WHOLE.ctypes.data
    strides = tuple(stride // 4 for stride in view.strides)
    piece = piece._replace(box=Box.whole(view.shape), offset=offset, strides=strides)
    out = np.zeros(view.shape, np.float32)
    recipe.fill(out, piece, piece.box, 16 * max_elements, None)
    assert np.array_equal(out, view) and max(recipe.asked) <= max_elements
