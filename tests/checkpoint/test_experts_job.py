from importlib.util import find_spec

import pytest

from tests.checkpoint import scenarios

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("transformers")), reason="needs PyTorch and transformers"
)


def test_experts_load_into_fsdp2_and_train_on(run_job):
    _, outcomes = run_job("experts_job")
    for name in scenarios.names_in("experts_job"):
        scenarios.assert_passed(outcomes, name)
        assert len(outcomes[name]) == 2 + 3
