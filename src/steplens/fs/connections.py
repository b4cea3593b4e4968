from steplens.fs.stores import connection as connection  # FORWARD  # fmt: skip  # isort: skip

from steplens.fs.stores import has_folders as has_folders  # FORWARD  # fmt: skip  # isort: skip
