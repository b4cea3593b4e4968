from steplens.checkpoint._reading import Batch as Batch  # FORWARD  # fmt: skip  # isort: skip

from steplens.checkpoint._reading import Slab as Slab  # FORWARD  # fmt: skip  # isort: skip
