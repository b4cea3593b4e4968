from steplens.taxonomy.kernels import MATRIX_FAMILIES as MATRIX_FAMILIES  # FORWARD  # fmt: skip  # isort: skip
from steplens.taxonomy.kernels import kernel_family as family  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.taxonomy.kernels import rounds_to_tf32 as rounds_to_tf32  # FORWARD  # fmt: skip  # isort: skip
from steplens.taxonomy.kernels import uses_tensor_cores as uses_tensor_cores  # FORWARD  # fmt: skip  # isort: skip
