from steplens.taxonomy.communication import GLOO_PREFIX as GLOO_PREFIX  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.taxonomy.communication import POINT_TO_POINT as POINT_TO_POINT  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.taxonomy.communication import SYNCHRONIZING as SYNCHRONIZING  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip

from steplens.taxonomy.communication import role_in_description as role_in_description  # FORWARD  # noqa: E501, RUF100  # fmt: skip  # isort: skip
