"""The server, its pages and the HTML report."""

from importlib import import_module

# Importing a module registers its commands, and the help lists them in this order.
for _module in (
    "api.operations",
    "api.compare_commands",
    "api.exporting",
    "monitor.commands",
    "cluster.commands",
    "cluster.device_commands",
    "api.checkpoint",
    "api.sharding",
):
    import_module(f"steplens.{_module}")
