from steplens.readers.resolve.steps import NO_SUCH_MARKER as NO_SUCH_MARKER  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.resolve.steps import STEP_NOTES as STEP_NOTES  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.resolve.steps import StepInputs as StepInputs  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
from steplens.readers.resolve.steps import resolve_steps as resolve_steps  # FORWARD  # noqa: RUF100, F401, E402, E501, I001, N812  # fmt: skip  # isort: skip
