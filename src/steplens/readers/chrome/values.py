from steplens.readers.builder.arguments import values_for as values_for  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.builder.arguments import values_among as values_among  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
