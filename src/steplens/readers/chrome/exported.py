from steplens.readers.builder.exported import EXPORT_KEY as EXPORT_KEY  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.builder.exported import EXPORT_VERSION as EXPORT_VERSION  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.builder.exported import ExportManifest as Exported  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.builder.exported import ExportedCapture as ExportedCapture  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.builder.exported import ExportedStep as ExportedStep  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.builder.exported import ExportedTrack as ExportedTrack  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip

__all__ = ["Exported"]  # FORWARD  # noqa: RUF100, RUF022, E501  # fmt: skip
