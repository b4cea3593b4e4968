from steplens.analysis.timeline.tracks import _without_overlaps as _without_overlaps  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
from steplens.analysis.timeline.tracks import Buckets as Buckets  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
from steplens.analysis.timeline.tracks import Lane as Lane  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
