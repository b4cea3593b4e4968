from steplens.analysis.compare.verdict import GateLimit as Limit  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
from steplens.analysis.compare.verdict import Gate as Gate  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
