from steplens.analysis.distributed.stragglers import StragglerCause as Cause  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
from steplens.analysis.distributed.stragglers import Explanation as Explanation  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
