"""One reader for each format. Each gives an `EntryCatalog`, and reads no tensor."""

from steplens.checkpoint._readers import orbax as zarr  # FORWARD  # noqa
