from steplens.ingest.parse.documents import read_file as read_file  # FORWARD  # fmt: skip  # isort: skip
