import pickle

import httpx

from tests.formats import call, flight_record
from tests.web.serving import served


def test_the_pages_of_a_hung_job_lead_with_the_culprit(tmp_path, cache):
    (tmp_path / "hung").mkdir()
    for rank in range(4):
        calls = [call(1)] if rank == 2 else [call(1), call(2, "started")]
        (tmp_path / f"hung/trace_{rank}").write_bytes(pickle.dumps(flight_record(calls)))
    with served(tmp_path, cache) as base, httpx.Client(trust_env=False, timeout=60) as client:
        for page in ("overview", "distributed"):
            blocks = client.get(f"{base}api/pages/{page}?run=hung").json()["blocks"]
            assert blocks[0]["text"] == "Rank 2 never entered all_reduce #2 of group 0."
        (straggler,) = client.get(f"{base}api/ranks?run=hung").json()["stragglers"]
    assert (straggler["rank"], straggler["cost_ns"]) == (2, None)
