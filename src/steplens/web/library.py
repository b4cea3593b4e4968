from steplens.ingest.library import UnknownRunError as UnknownRunError  # FORWARD  # fmt: skip  # isort: skip

from steplens.ingest.library import ResultCache as Once  # FORWARD  # fmt: skip  # isort: skip

from steplens.ingest.library import Library as Library  # FORWARD  # fmt: skip  # isort: skip
import sys; sys.modules[__name__] = sys.modules["steplens.ingest.library"]  # FORWARD  # noqa  # fmt: skip  # isort: skip

__all__ = ['Once']  # FORWARD  # fmt: skip
