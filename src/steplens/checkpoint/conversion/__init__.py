"""Plans a conversion as data, and carries it out."""

from steplens.checkpoint.conversion import copying as workers  # FORWARD  # noqa
