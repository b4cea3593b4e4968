from steplens.ingest.listing import list_runs as list_runs  # FORWARD  # fmt: skip  # isort: skip

from steplens.ingest.listing import encodable as encodable  # FORWARD  # fmt: skip  # isort: skip
