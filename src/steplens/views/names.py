from steplens.views.text import printable as printable  # FORWARD  # fmt: skip  # isort: skip
