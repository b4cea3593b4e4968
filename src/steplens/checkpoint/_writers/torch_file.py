from steplens.checkpoint._writers.dcp import Name as Name  # FORWARD  # fmt: skip  # isort: skip

from steplens.checkpoint._writers.dcp import Persistent as Persistent  # FORWARD  # fmt: skip  # isort: skip

from steplens.checkpoint._writers.dcp import dumps as dumps  # FORWARD  # fmt: skip  # isort: skip

from steplens.checkpoint._writers.dcp import tensor_frame as tensor_frame  # FORWARD  # fmt: skip  # isort: skip

from steplens.checkpoint._writers.dcp import _tensor_pickle  # FORWARD  # noqa: F401
