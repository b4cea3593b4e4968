from steplens.checkpoint._pieces import plan_fetches as plan_fetches  # FORWARD  # fmt: skip  # isort: skip
