from steplens.store.nesting import track_slices as track_slices  # FORWARD  # fmt: skip  # isort: skip

from steplens.store.nesting import event_order as event_order  # FORWARD  # fmt: skip  # isort: skip
