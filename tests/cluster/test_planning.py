import json
import math
import re
import subprocess
from dataclasses import replace
from itertools import product

import pytest

from steplens import SteplensError
from steplens.cluster import (
    Hardware,
    Parallelism,
    Training,
    Transformer,
    estimate_step,
    plan,
    recipe,
)
from steplens.cluster._planner.job import TrainingJob
from steplens.cluster._planner.step import stage_footprint
from steplens.sharding import Layout, Mesh
from tests.cluster.models import DEEPSEEK_V3, LLAMA_8B, MIXTRAL, SMALL

LLAMA = Transformer.from_config(LLAMA_8B)
TRAINING = Training(seq_len=2048, global_batch=16)


@pytest.fixture
def planned(tmp_path, cli):
    def run(config, flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return cli("plan", tmp_path, *flags.split())

    return run


def test_the_best_equals_that_of_a_blind_search():
    found = []
    for tp, pp, zero, micro_batch in product((1, 2, 4), (1, 2, 4), range(4), (1, 2, 4, 8, 16)):
        if tp * pp <= 4 and not 16 % (4 // (tp * pp) * micro_batch):
            split = Parallelism(dp=4 // (tp * pp), tp=tp, pp=pp, zero=zero, micro_batch=micro_batch)
            found.append(estimate_step("h100", LLAMA, TRAINING, split))
    planned = plan("4xh100", LLAMA, TRAINING, schedule="1f1b", recompute="none", async_tp=False)
    roomy = (each for each in found if each.high_bytes <= planned.usable_bytes)
    assert planned.best.step_ns == min(each.step_ns for each in roomy)


def test_rows_use_every_device_and_those_that_fit_come_first(planned):
    answer = planned(LLAMA_8B, "--on 8xh100 --global-batch 32 --price-per-hour 2 --json").json
    rows = answer["rows"]
    assert {row["dp"] * row["tp"] * row["pp"] * row["cp"] for row in rows} == {8}
    fitting = [row for row in rows if row["peak_bytes"] <= answer["usable_bytes"]]
    assert fitting == [row for row in rows if row["fits"]] == rows[: len(fitting)] != rows
    roomy = [row for row in rows if row["high_bytes"] <= answer["usable_bytes"]]
    assert roomy == rows[: len(roomy)] and 0 < len(roomy) < len(fitting)
    for tier in (roomy, fitting[len(roomy) :]):
        assert tier == sorted(tier, key=lambda row: row["step_ns"])
    assert rows[-1]["over_bytes"] == rows[-1]["peak_bytes"] - answer["usable_bytes"]
    assert {row["schedule"] for row in rows} == {"1f1b", "interleaved"}


def test_flags_pin_choices(planned):
    flags = "--on 16xh100 --tp 2 --ep 4 --zero 3 --recompute full --schedule gpipe --micro-batch 2"
    rows = planned(MIXTRAL, f"{flags} --json").json["rows"]
    pinned = ("tp", "ep", "zero", "recompute", "schedule", "micro_batch")
    assert {tuple(map(row.get, pinned)) for row in rows} == {(2, 4, 3, "full", "gpipe", 2)}
    text = planned(MIXTRAL, flags).out
    assert "an estimated" in text and "--expert-model-parallel-size=4" in text
    # The driver's 79.2 GiB, less the context.
    assert "of the 84.5 GB usable" in text


def test_a_plan_for_torchtitan_is_one_that_it_can_run(planned):
    answer = planned(SMALL, "--on 4xh100 --software torchtitan --json").json
    assert {row["zero"] for row in answer["rows"] if row["dp"] > 1} == {2, 3}
    assert answer["recipe"]["torchtitan"]


def test_when_nothing_fits_it_says_by_how_much_and_what_would():
    nothing = plan("1xa100", LLAMA, TRAINING)
    count = re.search(r"GB over; (\d+) × A100-SXM-80GB would fit", nothing.notes[0].message)[1]
    assert nothing.best is None and plan(f"{count}xa100", LLAMA, TRAINING).best
    pinned = plan("4xa100", LLAMA, TRAINING, dp=4, zero=0)
    assert "without pinning dp, zero" in pinned.notes[0].message


def test_unknown_memory_is_not_taken_to_fit(planned, tmp_path):
    (tmp_path / "x.toml").write_text('name = "X"\nbf16_tflops = 100\nbandwidth_gb_s = 1000\n')
    answer = planned(SMALL, f"--on {tmp_path / 'x.toml'} --json").json
    assert {row["fits"] for row in answer["rows"]} == {None}
    assert answer["notes"][0]["kind"] == "unknown_memory"
    assert "on X: an estimated" in planned(SMALL, f"--on {tmp_path / 'x.toml'}").out


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--on 8xh100 --tp 3", "tp 3 does not divide 8"),
        ("--on 8xh100 --dp 8 --global-batch 4", "batch of 4"),
        ("--on 8xh100 --ep 2", "needs a mixture of experts"),
        ("--on 8xh100 --pp 0", "pp is 0"),
        ("--on h100 --tokens lots", "such as 300B"),
        ("--on h100 --within 3", "needs --tokens"),
        ("--on h100 --tokens 1B --within 0", "positive"),
        ("--on h100 --tokens 1B --budget 5", "--price-per-hour"),
        ("--on 8xh100 --seq-len 0", "seq_len is 0"),
        ("--on 8xh100 --network-gb-s -1", "network_gb_s"),
        ("--on 8xh100 --schedule interleaved --pp 1", "needs a pipeline"),
        ("--on ~no-such-user/c.toml", "no such file"),
        ("--on 16xl4", "--network-gb-s"),
        ("--on 8xa100 --precision fp8", "fp8"),
    ],
)
def test_bad_flags_get_one_line(planned, flags, named):
    assert named in planned(SMALL, flags).refusal


def test_there_is_no_recipe_for_an_impossible_layout():
    with pytest.raises(SteplensError, match="tp 3 does not divide 32 heads"):
        recipe(LLAMA, TRAINING, Parallelism(tp=3))


def test_replicas_that_never_talk_need_no_network():
    inference = Training(seq_len=512, global_batch=16, passes="forward")
    assert plan("16xl4", Transformer.from_config(SMALL), inference, dp=16, zero=0).best


def test_an_unknown_pin_is_refused():
    with pytest.raises(SteplensError, match="micro_batch"):
        plan("h100", LLAMA, TRAINING, microbatch=1)


@pytest.mark.parametrize(("ep", "zero"), [(2, 1), (4, 3), (8, 3)])
def test_the_printed_layouts_shard_as_the_estimate_assumes(ep, zero):
    split = Parallelism(dp=4, cp=2, tp=2, pp=2, ep=ep, zero=zero)
    made = recipe(Transformer.from_config(MIXTRAL), TRAINING, split)
    mesh = Mesh(made.mesh)

    def share(tensors, *shape):
        local = Layout(made.layouts[tensors], mesh).local_shapes(shape)[0]
        return [whole // part for whole, part in zip(shape, local, strict=True)]

    shards = 8 if zero == 3 else 1
    assert (mesh.size, mesh.axis_names[0], mesh.axis_names[-1]) == (32, "pp", "tp")
    assert share("out, down", 64, 64) == [shards, 2]
    assert share("experts' up", 8, 64, 64) == [ep, 2 * max(shards // ep, 1), 1]
    assert share("activations", 4, 64, 64) == [4, 4, 1]


def test_the_options_of_both_trainers():
    split = Parallelism(dp=2, tp=2, pp=4, zero=3, schedule="interleaved", chunks=2)
    made = recipe(LLAMA, TRAINING, split)
    assert {
        "--parallelism.data_parallel_shard_degree=2",
        "--parallelism.pipeline_parallel_schedule=Interleaved1F1B",
        "--parallelism.num_pp_microbatches=8",
        "--training.num_tokens_per_microbatch_per_dp_rank=2048",
    } <= set(made.torchtitan)
    assert {
        "--num-virtual-stages-per-pipeline-rank=2",
        "--data-parallel-sharding-strategy=optim_grads_params",
        "--sequence-parallel",
    } <= set(made.megatron)
    uneven = recipe(Transformer.from_config(SMALL), TRAINING, Parallelism(dp=2, pp=3, zero=1))
    assert "--pipeline-model-parallel-layout=Ettt|ttt|ttL" in uneven.megatron
    assert uneven.torchtitan is None


@pytest.mark.parametrize(("layers", "pp", "chunks"), [(80, 4, 5), (126, 16, 8), (61, 8, 4)])
def test_torchtitan_arrives_at_the_planned_number_of_stages(layers, pp, chunks):
    model = Transformer.from_config(LLAMA_8B | {"num_hidden_layers": layers})
    tried = plan(f"{pp}xgb300", model, TRAINING, pp=pp).rows
    split = next(row.parallelism for row in tried if row.parallelism.chunks == chunks)
    options = " ".join(recipe(model, TRAINING, split).torchtitan)
    each, first, last = (
        int(re.search(rf"{name}=(\d+)", options)[1])
        for name in ("layers_per_stage", "first_stage_less_layers", "last_stage_less_layers")
    )
    # Its own formula, in `pipeline_parallel.py`.
    assert math.ceil((layers + first + last) / each) == pp * chunks


@pytest.mark.parametrize("ep", [2, 8])
def test_a_recipe_folds_experts_over_tensor_ranks(ep):
    split = Parallelism(dp=2, tp=4, ep=ep, expert_tp=1, zero=1)
    made = recipe(Transformer.from_config(MIXTRAL), TRAINING, split)
    mesh = Mesh(made.mesh)
    assert Layout(made.layouts["experts' up"], mesh).local_shapes((8, 64, 64))[0][:2] == (
        8 // ep,
        64,
    )
    assert Layout(made.layouts["out, down"], mesh).local_shapes((64, 64))[0] == (64, 16)
    assert "--expert-tensor-parallel-size=1" in made.megatron


def test_tokens_become_days_and_money(planned):
    flags = "--on 4xh100 --seq-len 1000 --global-batch 100 --tokens 2.5B --price-per-hour 3"
    row = planned(SMALL, f"{flags} --json").json["rows"][0]
    hours = 25_000 * row["step_ns"] / 3.6e12
    assert (row["days"], row["cost"]) == pytest.approx((hours / 24, hours * 4 * 3))
    assert row["low_cost"] < row["cost"] < row["high_cost"]
    assert "2,500,000,000 tokens take" in planned(SMALL, flags).out


def test_a_deadline_gets_the_fewest_devices_that_keep_it(planned):
    flags = "--seq-len 2048 --global-batch 384 --tokens 1T --tp 1 --pp 1 --json"
    days = {n: planned(SMALL, f"--on {n}xh100 {flags}").json["rows"][0]["days"] for n in (16, 24)}
    answer = planned(SMALL, f"--on h100 --within {sum(days.values()) / 2} {flags}").json
    assert (answer["devices"], answer["keeps_limits"]) == (24, True)
    capped = planned(SMALL, f"--on 16xh100 --within {days[24]} {flags}").json
    assert (capped["devices"], capped["keeps_limits"]) == (16, False)
    assert capped["notes"][0]["kind"] == "limit_missed"


def test_a_budget_gets_the_fewest_devices_that_fit(planned):
    flags = "--on a100 --global-batch 16 --tokens 1B --price-per-hour 2 --pp 1 --json"
    assert not planned(LLAMA_8B, flags).json["rows"][0]["fits"]
    answer = planned(LLAMA_8B, f"{flags} --budget 1000").json
    assert answer["devices"] == 2 and answer["rows"][0]["cost"] < 1000
    assert planned(LLAMA_8B, f"{flags} --budget 10").json["keeps_limits"] is False


def test_many_experts_fold_over_tensor_ranks():
    model = Transformer.from_config(DEEPSEEK_V3)
    training = Training(seq_len=4096, global_batch=512)
    found = plan("256xh100", model, training, tp=2, pp=8, ep=32, micro_batch=1)
    assert {row.parallelism.expert_tp for row in found.rows} == {1}


def test_a_slow_network_gets_sharding_within_nodes():
    slow = Hardware.of("32xa100", network_gb_s=2)
    training = Training(seq_len=4096, global_batch=256, software="fsdp-compiled")
    best = plan(slow, LLAMA, training, tp=1, pp=1, cp=1).best.parallelism
    assert best.shard_group == 8
    assert (
        "--parallelism.data_parallel_replicate_degree=4" in recipe(LLAMA, training, best).torchtitan
    )


def test_megatron_gets_the_precision_kernels_and_environment_of_the_estimate():
    model = Transformer.from_config(MIXTRAL)
    training = Training(seq_len=2048, global_batch=16, precision="mxfp8", optimizer="adamw-bf16")
    made = recipe(model, training, Parallelism(dp=8, tp=2, ep=8, zero=1))
    assert {"--fp8-recipe=mxfp8", "--moe-grouped-gemm", "--exp-avg-dtype=bf16"} <= {*made.megatron}
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in made.megatron_environment
    sharded = recipe(model, training, Parallelism(dp=8, tp=2, zero=3))
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" not in sharded.megatron_environment


def test_a_faster_layout_without_headroom_is_named(planned):
    flags = "--on rtx-4090 --method lora --seq-len 512"
    rows = planned(LLAMA_8B, f"{flags} --json").json["rows"]
    named = re.search(r"Row (\d+) \(dp=1.*\) takes \d+% less", planned(LLAMA_8B, flags).out)
    number = int(named[1])
    assert rows[number - 1]["fits"] and rows[number - 1]["step_ns"] < rows[0]["step_ns"]


def test_torchtitans_recipe_has_the_precision_and_no_graphs_beside_a_pipeline():
    split = Parallelism(dp=2, pp=2, zero=3)
    made = recipe(LLAMA, replace(TRAINING, precision="fp8", cuda_graphs=True), split)
    assert {"--training.disable_cuda_graphs", "--compile.enable"} <= set(made.torchtitan)
    assert made.torchtitan_converters == ("Float8LinearConverter",)
    assert recipe(LLAMA, replace(TRAINING, precision="fp16"), split).torchtitan is None


def test_a_shell_reads_a_printed_recipe_as_its_options(planned, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    options = "--on 4xh100 --tp 2 --pp 2"
    printed = planned(SMALL, options).out.partition("Megatron-LM:")[2].partition("torchtitan:")[0]
    script = f"printf '%s\\n' {printed[printed.index('--tensor') :]}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    assert words.splitlines() == planned(SMALL, f"{options} --json").json["recipe"]["megatron"]


def test_a_deadline_can_end_between_the_usual_counts(planned):
    flags = "--seq-len 2048 --global-batch 960 --tokens 1T --tp 1 --pp 1 --json"
    days = {n: planned(SMALL, f"--on {n}xh100 {flags}").json["rows"][0]["days"] for n in (32, 40)}
    answer = planned(SMALL, f"--on h100 --within {sum(days.values()) / 2} {flags}").json
    assert (answer["devices"], answer["keeps_limits"]) == (40, True)


def spelled_stages(model, layout):
    options = recipe(model, Training(seq_len=4096, global_batch=64), layout).megatron
    (spelled,) = (option for option in options if "parallel-layout" in option)
    return [part.count("t") for part in spelled.partition("=")[2].split("|")]


def test_uneven_stages_leave_room_for_the_output_layer():
    # NVIDIA's recipe for 16 stages is "Et*4|(t*4|)*14tmL", where m is one more layer.
    model = Transformer.from_config(DEEPSEEK_V3 | {"num_nextn_predict_layers": 1}).with_mtp()
    assert spelled_stages(model, Parallelism(pp=16)) == [4] * 15 + [2]


def test_pinned_stages_reach_the_recipe_and_the_fullest_sets_the_memory():
    layout = Parallelism(pp=4, stage_layers=(2, 20, 8, 2))
    assert spelled_stages(LLAMA, layout) == [2, 20, 8, 2]
    step = estimate_step("8xh100", LLAMA, TRAINING, layout)
    layer = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336 + 2 * 4096
    assert step.memory.weights_bytes == 2 * 20 * layer
    with pytest.raises(SteplensError, match="does not deal 32 layers to 4 stages"):
        estimate_step("8xh100", LLAMA, TRAINING, replace(layout, stage_layers=(8, 8, 8)))


def test_16_bit_gradients_take_half_the_memory_and_are_in_the_recipe():
    narrow = replace(TRAINING, bf16_gradients=True)
    layout = Parallelism(dp=8, zero=1)
    memory = estimate_step("8xh100", LLAMA, narrow, layout).memory
    assert memory.gradients_bytes == 2 * LLAMA.parameters
    assert "--grad-reduce-in-bf16" in recipe(LLAMA, narrow, layout).megatron
    assert "--grad-reduce-in-bf16" not in recipe(LLAMA, TRAINING, layout).megatron


def test_a_last_stage_that_predicts_further_tokens_has_the_embedding_too():
    plain = Transformer.from_config(LLAMA_8B | {"num_hidden_layers": 4})
    further = replace(plain, predictions=2)
    last = [
        estimate_step("2xh100", model, TRAINING, Parallelism(pp=2)).last_stage.weights_bytes
        for model in (plain, further)
    ]
    assert last[1] - last[0] == 2 * 128256 * 4096


def test_routing_within_groups_sends_fewer_copies_between_nodes():
    def waits(**routing):
        model = Transformer.from_config(DEEPSEEK_V3 | {"num_hidden_layers": 8} | routing)
        layout = Parallelism(dp=64, ep=64, zero=1)
        training = Training(seq_len=4096, global_batch=64 * 256)
        return estimate_step("64xh100", model, training, layout).exposed_comm_ns

    # Eight choices fall on 5.25 of 8 nodes on average, and on 3.60 of 4.
    ratio = waits(n_group=8, topk_group=4) / waits(n_group=1, topk_group=1)
    assert ratio == pytest.approx(3.60 / 5.25, rel=0.05)


def test_hyper_connections_widen_what_a_recomputed_layer_keeps():
    def kept(streams):
        config = {"model_type": "deepseek_v4", "hidden_size": 4096, "hc_mult": streams}
        model = Transformer.from_config(config | {"num_hidden_layers": 4})
        layout = Parallelism(recompute="full")
        return stage_footprint(TrainingJob(model, TRAINING, layout), 0, 4).saved

    assert (kept(4), kept(2)) == tuple(4 * 2048 * 4096 * 2 * streams for streams in (4, 2))
