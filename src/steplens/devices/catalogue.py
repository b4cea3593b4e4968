from steplens.devices.hardware import recognise_device as recognise_device  # FORWARD  # fmt: skip  # isort: skip

from steplens.devices.hardware import GIB as GIB  # FORWARD  # fmt: skip  # isort: skip

from steplens.devices.hardware import FAMILIES as FAMILIES  # FORWARD  # fmt: skip  # isort: skip

from steplens.devices.hardware import load_device as load_device  # FORWARD  # fmt: skip  # isort: skip

from steplens.devices.hardware import device_to_toml as device_to_toml  # FORWARD  # fmt: skip  # isort: skip

from steplens.devices.hardware import Device as Device  # FORWARD  # fmt: skip  # isort: skip

from steplens.devices.hardware import catalogue as catalogue  # FORWARD  # fmt: skip  # isort: skip
