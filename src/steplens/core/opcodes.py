from steplens.core.unpickling import DAMAGED as DAMAGED  # FORWARD  # fmt: skip  # isort: skip

from steplens.core.unpickling import TANGLED as TANGLED  # FORWARD  # fmt: skip  # isort: skip

from steplens.core.unpickling import Effect as Effect  # FORWARD  # fmt: skip  # isort: skip

from steplens.core.unpickling import pickle_length as pickle_length  # FORWARD  # fmt: skip  # isort: skip
