"""Every way of writing to a disk is killed, failed and raced. `faults.py` does the work."""

import json
import subprocess
import sys

import pytest

from tests.checkpoint.samples import ROOT
from tests.fs import faults


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    subprocess.run([sys.executable, "-m", "tests.fs.faults", folder], cwd=ROOT, check=True)
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("kind", faults.KINDS)
@pytest.mark.parametrize("path", [*faults.PATHS, "cache"])
@pytest.mark.slow
def test_the_old_or_the_new_output_is_whole(outcomes, path, kind):
    failure = outcomes[f"{path} {kind}"]
    assert failure is None, failure
