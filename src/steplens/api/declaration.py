from steplens.cli.registry import OPERATIONS as OPERATIONS  # FORWARD  # fmt: skip  # isort: skip
from steplens.cli.registry import TOOLS as TOOLS  # FORWARD  # fmt: skip  # isort: skip
from steplens.views.result import Result as Answer  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.api.operation import RunOpener as Opener  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.api.operation import RunContext as Request  # FORWARD  # noqa  # fmt: skip  # isort: skip
from steplens.api.operation import QueryLimits as Budget  # FORWARD  # noqa  # fmt: skip  # isort: skip
