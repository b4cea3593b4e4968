"""VisualDL's own front end, from its wheel, as a client of our server."""

import mimetypes
import shutil
import subprocess
import sys
import zipfile
from urllib.parse import urlsplit

import pytest

from tests.web.serving import served

pytestmark = pytest.mark.install
DIST = "visualdl/server/dist/"
SETTINGS = {"PUBLIC_PATH": "/app", "BASE_URI": "/app", "API_URL": "/app/api"}
SETTINGS |= dict.fromkeys(("API_TOKEN_KEY", "THEME", "TELEMETRY_ID"), "")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
    subprocess.run([*download, "visualdl==2.5.3"], check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.iterdir())) as archive:
        yield archive


@pytest.mark.parametrize(
    ("run", "operator"),
    [("visualdl/logs/cpu_twin", "matmul"), ("corpus/ddp-nccl-metadata-a100", "aten::")],
)
def test_it_shows_our_runs(shared, wheel, browser, tmp_path, cache, run, operator):
    shutil.copytree(shared / run, tmp_path / "run")
    names, failures = set(wheel.namelist()), []
    with served(tmp_path, cache) as base:

        def answer(route):
            path = urlsplit(route.request.url).path
            if not route.request.url.startswith(base):
                return route.abort()
            if path.startswith("/app/api/"):
                return route.continue_()
            name = DIST + path.removeprefix("/app/")
            name = name if name in names else f"{DIST}index.html"
            body = wheel.read(name)
            for key, value in SETTINGS.items():
                body = body.replace(b"{{%s}}" % key.encode(), value.encode())
            return route.fulfill(body=body, content_type=mimetypes.guess_type(name)[0])

        context = browser.new_context()
        context.add_cookies([{"name": "vdl_lng", "value": "en", "url": base}])
        context.route("**/*", answer)
        page = context.new_page()
        page.on("response", lambda r: "/api/" in r.url and failures.append(r.json()["msg"]))
        page.goto(f"{base}app/profiler")
        page.wait_for_selector("td:has-text('compute_loss'), td:has-text('Optimizer.step')")
        for view in ("Overview", "Operator"):
            page.locator("aside").get_by_text(view, exact=True).locator("visible=true").click()
        page.wait_for_selector(f"td:has-text('{operator}')")
        assert failures and not any(failures)
        context.close()
