from steplens.taxonomy.tags import Tag as Call  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.taxonomy.tags import tag_pattern as call_pattern  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.taxonomy.tags import BLOCKING as BLOCKING  # FORWARD  # fmt: skip  # isort: skip
from steplens.taxonomy.tags import LAUNCHES as LAUNCHES  # FORWARD  # fmt: skip  # isort: skip
from steplens.taxonomy.tags import SYNCS as SYNCS  # FORWARD  # fmt: skip  # isort: skip
