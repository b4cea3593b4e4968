from steplens.devices.catalogue import device_to_toml as as_toml  # FORWARD  # fmt: skip  # isort: skip
from steplens.devices.catalogue import is_calibration_file as is_calibration  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['as_toml', 'is_calibration']  # FORWARD  # fmt: skip
