"""To be deleted when `replay` no longer imports it."""

from steplens.store.capture import Tables

kernel_families = Tables.kernel_families
