from steplens.analysis.distributed.groups import infer_role as role_of  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
from steplens.analysis.distributed.groups import described_role as described_role  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
