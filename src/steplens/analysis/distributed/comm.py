from steplens.analysis.distributed.groups import comm as comm  # FORWARD  # fmt: skip  # isort: skip

from steplens.analysis.distributed.groups import CommRow as CommRow  # FORWARD  # fmt: skip  # isort: skip
