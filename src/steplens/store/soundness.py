from steplens.store.saved import faults as faults  # FORWARD  # fmt: skip  # isort: skip
