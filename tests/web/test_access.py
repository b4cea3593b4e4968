"""With no flags, only the one who started the server gets in."""

import stat
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from tests.web.serving import SETTLED, served

NO_SCREEN = dict.fromkeys(("STEPLENS_TOKEN", "BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), "")


def test_a_request_without_the_token_is_refused_on_loopback(logs, cache):
    with served(logs, cache, guarded=True, env=NO_SCREEN) as link:
        base, token = link.split("?token=")
        assert base.startswith("http://127.0.0.1:") and len(token) >= 24
        with httpx.Client(base_url=base, trust_env=False) as client:
            for path in ("", "api/runs", "api/summary?run=gpu", "app/api/profiler/runs"):
                assert client.get(path).status_code == 401
            assert client.get(f"api/runs?token={token}").json()["rows"]


def test_the_browser_gets_in_with_the_token_in_no_command_line(logs, cache, tmp_path, browser):
    told, program = tmp_path / "arguments", tmp_path / "browser"
    program.write_text(f'#!/bin/sh\necho "$@" > "{told}.draft" && mv "{told}.draft" "{told}"\n')
    program.chmod(0o755)
    with served(logs, cache, guarded=True, env=NO_SCREEN | {"BROWSER": str(program)}) as link:
        deadline = time.monotonic() + 60
        while not told.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        address = told.read_text().strip()
        file = Path(urlsplit(address).path)
        assert link.partition("?token=")[2] not in address
        assert stat.S_IMODE(file.parent.stat().st_mode) == 0o700
        page = browser.new_page()
        page.goto(address)
        page.wait_for_selector(SETTLED)
        page.reload()
        page.wait_for_selector(SETTLED)
        assert "gpu" in page.inner_text("main") and "token" not in page.url
        page.close()
        colleague = browser.new_page()
        base, token = link.split("?token=")
        colleague.goto(f"{base}#run=gpu&page=sql")
        colleague.get_by_label("Token").fill(token)
        colleague.get_by_role("button", name="Open").click()
        colleague.wait_for_selector("textarea")
        assert colleague.url == f"{base}#run=gpu&page=sql"
        colleague.close()
    assert not file.parent.exists()
