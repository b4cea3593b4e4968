from steplens.checkpoint._writers.torch_file import Name as Name  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
from steplens.checkpoint._writers.torch_file import dumps as dumps  # FORWARD  # noqa: RUF100, F401, E501, I001  # fmt: skip  # isort: skip
