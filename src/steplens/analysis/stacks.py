from steplens.analysis.spans import stacks_of as stacks_of  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.spans import paths as paths  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.spans import stack_of as stack_of  # FORWARD  # fmt: skip  # isort: skip
