from steplens.api.tensors import convert as convert  # FORWARD  # fmt: skip  # isort: skip

from steplens.api.tensors import verify as verify  # FORWARD  # fmt: skip  # isort: skip

from steplens.api.tensors import diff as diff  # FORWARD  # fmt: skip  # isort: skip

from steplens.api.tensors import list_ as list_  # FORWARD  # fmt: skip  # isort: skip
