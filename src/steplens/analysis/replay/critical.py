from steplens.analysis.replay.model import PathSegments as Stretch  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
from steplens.analysis.replay.model import critical_path as critical_path  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
