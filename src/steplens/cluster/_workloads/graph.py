from steplens.costs.ops import COLLECTIVE as COLLECTIVE  # FORWARD  # fmt: skip  # isort: skip
from steplens.costs.ops import SYNC as SYNC  # FORWARD  # fmt: skip  # isort: skip
from steplens.costs.ops import VIEW as VIEW  # FORWARD  # fmt: skip  # isort: skip
from steplens.costs.ops import Kernel as Kernel  # FORWARD  # fmt: skip  # isort: skip
from steplens.costs.ops import RankGroup as Group  # FORWARD  # fmt: skip  # isort: skip
from steplens.cluster._graphs.graph import OpGraph as Graph  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['COLLECTIVE', 'SYNC', 'VIEW', 'Kernel', 'Group', 'Graph']  # FORWARD  # noqa  # fmt: skip
