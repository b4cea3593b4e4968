from steplens.store.schema import decode_args as decode_args  # FORWARD  # fmt: skip  # isort: skip

from steplens.store.schema import POOLED_FREE as POOLED_FREE  # FORWARD  # fmt: skip  # isort: skip

from steplens.store.schema import EXPANDABLE as EXPANDABLE  # FORWARD  # fmt: skip  # isort: skip

from steplens.store.schema import DEVICE_FREE as DEVICE_FREE  # FORWARD  # fmt: skip  # isort: skip

from steplens.store.schema import input_shapes as input_shapes  # FORWARD  # fmt: skip  # isort: skip
