import pytest

from steplens import SteplensError
from steplens.cluster import (
    Cluster,
    Training,
    Transformer,
    Workload,
    estimate_step,
    plan,
    predict,
    recipe,
)
from steplens.devices.hardware import catalogue, recognise_device
from tests.cluster.models import LLAMA_8B, SMALL

MODEL = Transformer.from_config(SMALL)
TRAINING = Training(seq_len=512, global_batch=1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: plan("h100", "config.json", TRAINING), "model is a str"),
        (lambda: plan(Cluster("h100"), MODEL, TRAINING), "hardware is a Cluster"),
        (lambda: plan("8xh100", MODEL, TRAINING, tp=4, pp=4), "tp 4 × pp 4 does not divide 8"),
        (lambda: estimate_step("h100", MODEL, {}), "training is a dict"),
        (lambda: recipe(MODEL, TRAINING, {"tp": 2}), "parallelism is a dict"),
        (lambda: Workload.from_config(None, TRAINING), "config is a NoneType"),
        (lambda: predict("traces", "h100"), "steplens.open"),
    ],
)
def test_a_wrong_argument_is_named(call, words):
    with pytest.raises(SteplensError, match=words):
        call()


def test_a_time_comes_with_what_is_wrong_with_it():
    def warnings(cluster, config):
        costs = Cluster(cluster).measure_costs(Workload.from_config(config, TRAINING))
        return [note.kind for note in costs.notes if note.level == "warning"]

    # 8B parameters at 18 bytes each are 145 GB.
    assert warnings("h100", LLAMA_8B) == ["does_not_fit"]
    assert warnings("b200", LLAMA_8B) == []
    assert warnings("8xh100", SMALL) == ["idle_devices"]


def test_a_modelled_run_knows_its_device():
    assert [recognise_device(device.name) for device in catalogue()] == catalogue()
    costs = Cluster("h100").measure_costs(Workload.from_config(SMALL, TRAINING))
    assert predict(costs.run, "h100").step_ns == costs.run_time_ns
