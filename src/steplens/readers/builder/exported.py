from steplens.readers.builder.metadata import ExportedStep as ExportedStep  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.builder.metadata import EXPORT_KEY as EXPORT_KEY  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.builder.metadata import EXPORT_VERSION as EXPORT_VERSION  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.builder.metadata import ExportManifest as ExportManifest  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.builder.metadata import ExportedTrack as ExportedTrack  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.readers.builder.metadata import ExportedCapture as ExportedCapture  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
