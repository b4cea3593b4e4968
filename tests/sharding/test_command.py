import pytest

from steplens.costs.transfers import LinkSpeeds, plan_cost
from steplens.sharding import Layout, Mesh, Topology, plan_relayout

GATHER = ("relayout", "1000x1000", "x,*", "*,*", "--mesh", "x=4")


def test_the_plan_and_its_cost(cli):
    answer = cli(*GATHER, "--max-temp", "1GB", "--network-gb-s", "10", "--json").json
    row = {"held_bytes": 10**6, "needed_bytes": 4 * 10**6, "bytes_received": 3 * 10**6}
    assert answer["rows"] == [{"device": d, **row, "bytes_sent": 3 * 10**6} for d in range(4)]
    assert (answer["bytes_moved"], answer["transfers"], answer["rounds"]) == (12 * 10**6, 12, 1)
    assert answer["estimated_ns"] == 300_000 + 10_000
    assert answer["collective"]["kind"] == "all_gather"
    assert "modelled, not measured: 10 GB/s" in answer["notes"][0]["message"]


def test_islands_carry_part_of_the_load(cli):
    answer = cli(
        *GATHER, "--max-temp", "1GB", "--per-node", "2", "--latency-us", "0", "--json"
    ).json
    assert (answer["network_bytes"], answer["estimated_ns"]) == (8 * 10**6, 2 * 10**6 / 50)


def test_each_round_costs_its_busiest_link():
    layouts = Layout("*", Mesh("x=1@7")), Layout("t", Mesh("t=2@3,9"))
    topology = Topology.from_hosts("abb", [3, 7, 9])
    plan = plan_relayout([4 << 20], "int8", *layouts, max_temp_bytes=2 << 20, topology=topology)
    cost = plan_cost(plan, LinkSpeeds(network_gb_s=2, link_gb_s=1, latency_us=5))
    assert (cost.time_ns, cost.network_bytes) == (2 * (5000 + (1 << 20)), 2 << 20)


def test_transfers_to_another_mesh(cli):
    arguments = ("relayout", "3", "x", "*", "--mesh", "x=2", "--to-mesh", "t=1@5")
    assert cli(*arguments, "--by", "transfer", "--dtype", "bf16", "--csv").out.splitlines() == [
        "round,sender,receiver,bytes,action,slices",
        "0,0,5,4,copy,0:2",
        "0,1,5,2,copy,2:3",
    ]


def test_the_text_leads_with_the_cost(cli):
    text = cli(*GATHER, "--top", "2").out
    assert text.startswith("float32[1000, 1000] moves 12.0 MB in an estimated")
    assert "One all_gather over x" in text and "│  0-3   │" in text and "and 2 more" in text
    assert cli("relayout", "8", "*", "x", "--mesh", "x=2").out.startswith("Nothing moves")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("relayout", "8by8", "x", "*", "--mesh", "x=2"), "'8by8' is no shape"),
        (("relayout", "8", "y", "*", "--mesh", "x=2"), "no axis 'y'"),
        (("relayout", "8x8", "x", "*", "--mesh", "x=2"), "has rank 1"),
        (GATHER[:4], "--mesh"),
        ((*GATHER, "--dtype", "real"), "'real' is no element type"),
        ((*GATHER, "--max-temp", "much"), "'much' is no size"),
        ((*GATHER, "--max-temp", "1"), "holds no element"),
        ((*GATHER, "--max-temp", "4"), "takes 1,500,000 rounds"),
        ((*GATHER, "--per-node", "0"), "holds no device"),
        ((*GATHER, "--network-gb-s", "0"), "are no links"),
        ((*GATHER, "--link-gb-s", "nan"), "are no links"),
    ],
)
def test_bad_input(cli, arguments, words):
    assert words in cli(*arguments).refusal
