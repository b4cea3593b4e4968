from steplens.checkpoint._writers.torch_file import Name as Name  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.checkpoint._writers.torch_file import dumps as dumps  # FORWARD  # noqa  # fmt: skip  # isort: skip
