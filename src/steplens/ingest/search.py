from steplens.fs.files import require_exists as require_path  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['require_path']  # FORWARD  # fmt: skip
