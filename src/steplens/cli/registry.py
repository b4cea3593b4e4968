"""Every command that follows from a declaration, including those of the packages above `api`."""

from steplens.api.operation import declared_in
from steplens.api.registry import API_OPERATIONS
from steplens.core.progress import Progress

# `steplens --help` follows this order, with the commands that read traces first.
_DECLARED = API_OPERATIONS | declared_in(
    "steplens.monitor.commands",
    "steplens.cluster.commands",
    "steplens.web.commands",
    "steplens.api.tensors",
)
_COMMANDS = {name: each for name, each in _DECLARED.items() if each.command}
OPERATIONS = {name: each for name, each in _COMMANDS.items() if each.takes is not Progress}
"""The commands that read traces."""
TOOLS = {name: each for name, each in _COMMANDS.items() if each.takes is Progress}
"""The commands that read no trace."""
