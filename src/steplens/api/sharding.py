from steplens.api.tensors import relayout as relayout  # FORWARD  # fmt: skip  # isort: skip
