from steplens.checkpoint._pieces import flat_boxes as flat_boxes  # FORWARD  # fmt: skip  # isort: skip

from steplens.checkpoint._pieces import Box as Box  # FORWARD  # fmt: skip  # isort: skip
