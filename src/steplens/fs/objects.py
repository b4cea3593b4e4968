from steplens.fs.staging import WORKDIR as WORKPLACE  # FORWARD  # fmt: skip  # isort: skip

from steplens.fs.staging import COMMIT as COMMIT  # FORWARD  # fmt: skip  # isort: skip

from steplens.fs.staging import Commit as Commit  # FORWARD  # fmt: skip  # isort: skip

from steplens.fs.staging import parse_commit as parse_commit  # FORWARD  # fmt: skip  # isort: skip

from steplens.fs.staging import StagedOutput as Stage  # FORWARD  # fmt: skip  # isort: skip

from steplens.fs.staging import copy_staged as put_in_place  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['WORKPLACE', 'Stage', 'put_in_place']  # FORWARD  # fmt: skip
