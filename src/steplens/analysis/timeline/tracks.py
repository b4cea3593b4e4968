from steplens.analysis.timeline import LaneBuckets as LaneBuckets  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.timeline import Track as Track  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.timeline import bucket_maxima as bucket_maxima  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.timeline import TrackIndex as TrackIndex  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.timeline import split_overlaps as split_overlaps  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.timeline import Lane as Lane  # FORWARD  # fmt: skip  # isort: skip
