from steplens.core.lazy import use_native as use_native  # FORWARD  # fmt: skip  # isort: skip
