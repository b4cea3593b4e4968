from steplens.analysis.timeline.tracks import Index as Index  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
from steplens.analysis.timeline.tracks import Track as Track  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
from steplens.analysis.timeline.tracks import highest_between as highest_between  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
