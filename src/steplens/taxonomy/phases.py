from steplens.taxonomy.steps import is_backward_range as is_backward_range  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
