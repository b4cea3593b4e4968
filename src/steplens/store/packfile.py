from steplens.store.cache import write_entry as write  # FORWARD  # noqa  # fmt: skip  # isort: skip
