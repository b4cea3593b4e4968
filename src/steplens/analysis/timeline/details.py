from steplens.analysis.timeline import totals_between as totals_between  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.timeline import matching_names as matching_names  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.timeline import event_detail as event_detail  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.timeline import search_events as search_events  # FORWARD  # fmt: skip  # isort: skip
