from steplens.taxonomy.kernels import short_kernel_name as short_kernel  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.taxonomy.stacks import is_library_frame as is_library_frame  # FORWARD  # fmt: skip  # isort: skip
from steplens.taxonomy.stacks import short_stack as short_stack  # FORWARD  # fmt: skip  # isort: skip
from steplens.taxonomy.stacks import source_line as source_line  # FORWARD  # fmt: skip  # isort: skip
