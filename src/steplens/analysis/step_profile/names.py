from steplens.taxonomy.stable_names import stable_kernel as stable_kernel  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
from steplens.taxonomy.stable_names import stable_name as stable_name  # FORWARD  # noqa: E402, E501, F401, N813, RUF100  # fmt: skip  # isort: skip
