import json
import shutil

import httpx

from tests.monitor.folders import hung, write_rank
from tests.traces import DEMO
from tests.web.conftest import HOSTILE
from tests.web.serving import served


def test_the_page_follows_a_job_and_leads_to_its_capture(tmp_path, tab_on):
    folder = tmp_path / "logs" / "job"
    for rank in range(4):
        write_rank(folder, rank, 4)
    with served(folder.parent, tmp_path / "cache") as address:
        tab = tab_on(address)
        page = tab.open("")
        page.wait_for_selector("h1.good:has-text('Healthy')")
        # Neither a control in use nor selected text may hold the page still.
        page.get_by_role("button", name="rank", exact=True).click()
        page.locator("h1").select_text()
        for number, reason in enumerate(("healthy", "slowdown"), 1):
            shutil.copytree(DEMO, folder / f"captures/{number}-{reason}")
            request = {"number": number, "reason": reason, "time_ns": number, "first_step": 9}
            request |= {"version": 1, "steps": 5, "analyst": 0}
            (folder / f".live/request{number}.json").write_text(json.dumps(request))
            report = {"version": 1, "headline": HOSTILE}
            (folder / f"captures/{number}-{reason}.json").write_text(json.dumps(report))
        write_rank(folder, 2, 4, {HOSTILE: 50}, **hung(HOSTILE))
        page.wait_for_selector("h1.bad:has-text('Rank 2 stopped')")
        assert HOSTILE in page.inner_text("li") and not page.query_selector("main img")
        found = httpx.get(f"{address}api/watch?run=job", trust_env=False).json()
        assert (found["state"], found["slow_rank"]["rank"]) == ("hung", 2)
        page.click("text=Capture 2 (slowdown)")
        assert "page=compare" in page.url and "a step" in tab.settled().inner_text("h1")
        assert "Typical step" in tab.open("run=job&page=overview").inner_text("h1")
        refused = httpx.get(f"{address}api/watch?run=job/captures/1-healthy", trust_env=False)
        assert refused.status_code == 400 and "no monitor's folder" in refused.text
        page.close()
