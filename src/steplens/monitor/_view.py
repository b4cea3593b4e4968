from steplens.monitor.view import JobView as JobView  # FORWARD  # fmt: skip  # isort: skip
