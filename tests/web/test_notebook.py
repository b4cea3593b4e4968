"""A notebook runs in a real kernel, and a browser drives its timeline through that kernel.

The page here stands in for Jupyter's widget manager: it carries the widget's messages, and nothing
else. `scripts/check_jupyterlab.py` does the same in JupyterLab itself.
"""

import json
import sys
from contextlib import contextmanager

import pytest

import steplens
from steplens import cluster
from tests.mcp.conftest import LLAMA
from tests.traces import DEMO
from tests.web.conftest import HOSTILE

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("anywidget")

PLOTLY = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"
CELLS = [
    "import steplens; run = steplens.open(HOSTILE_RUN); run.summary()",
    "run.kernels()",
    "import polars; assert isinstance(_, polars.DataFrame); _.select('calls')",
    "steplens.compare(OLD_RUN, NEW_RUN)",
    "steplens.open(DEMO_RUN).timeline(rank=2, steps=5, height=500)",
]
MANAGER = """async (state) => {
  const listeners = new Set();
  const model = {
    get: (name) => state[name],
    on: (event, listener) => event === "msg:custom" && listeners.add(listener),
    off: (_, listener) => listeners.delete(listener),
    send: async (request) => {
      const reply = await askKernel(request);
      for (const listener of listeners) listener(reply);
    },
  };
  window.keysSeen = [];
  document.addEventListener("keydown", (event) => keysSeen.push(event.key));
  const url = URL.createObjectURL(new Blob([state._esm], {type: "text/javascript"}));
  (await import(url)).default.render({model, el: document.body});
}"""


@contextmanager
def executed(cells, tmp_path):
    """Gives the client, whose kernel is still alive."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client = nbclient.NotebookClient(notebook, timeout=120, shutdown_kernel="immediate")
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable
    with client.setup_kernel(cleanup_kc=True, cwd=tmp_path):
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
        yield client


@pytest.fixture(scope="module")
def kernel(logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    paths = {"HOSTILE": "hostile", "OLD": "pair/old", "NEW": "pair/new", "DEMO": "demo"}
    names = "; ".join(f"{name}_RUN = {str(logs / path)!r}" for name, path in paths.items())
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("STEPLENS_CACHE", "IPYTHONDIR", "JUPYTER_DATA_DIR"):
            patch.setenv(variable, str(folder / variable))
        with executed([names, *CELLS], folder) as client:
            yield client


def shown(kernel, cell):
    return [output.data for output in kernel.nb.cells[cell + 1].outputs if "data" in output]


def test_results_show_with_the_pages_charts(kernel, api, browser):
    summary, kernels, derived, comparison = (shown(kernel, cell) for cell in range(4))
    blocks = api("pages/overview", run="hostile").json()["blocks"]
    headline = blocks[0]
    chart = next(block for block in blocks if block["type"] == "figure")
    assert headline["text"] in summary[0]["text/html"]
    assert chart["figure"]["data"] in [each[PLOTLY]["data"] for each in summary if PLOTLY in each]
    assert [any(PLOTLY in each for each in cell) for cell in (kernels, derived, comparison)] == [
        True,
        False,
        True,
    ]
    assert "Slower" in comparison[0]["text/plain"]
    page = browser.new_page()
    page.set_content("".join(each["text/html"] for each in (*summary, *kernels)))
    assert HOSTILE[:30] in page.inner_text("table") and not page.query_selector("img, a, script")
    page.close()


def test_the_timeline_is_driven_through_the_kernel(kernel, tab_on):
    from jupyter_client import BlockingKernelClient

    (output,) = shown(kernel, 4)
    widget = output[WIDGET]["model_id"]
    channel = BlockingKernelClient()
    channel.load_connection_info(kernel.km.get_connection_info())
    channel.start_channels()
    channel.wait_for_ready(60)

    def ask_kernel(request):
        content = {"comm_id": widget, "data": {"method": "custom", "content": request}}
        channel.shell_channel.send(channel.session.msg("comm_msg", content))
        while (message := channel.get_iopub_msg(timeout=60))["msg_type"] != "comm_msg":
            pass
        return message["content"]["data"]["content"]

    try:
        page = tab_on("blob:").page
        page.expose_function("askKernel", ask_kernel)
        page.evaluate(MANAGER, kernel.widget_state[widget])
        canvas = page.wait_for_selector("canvas[data-current=true]")
        assert page.locator(".steplens-timeline").bounding_box()["height"] == 500
        before = canvas.screenshot()
        canvas.focus()
        page.keyboard.press("w")
        page.wait_for_selector("canvas[data-current=true]")
        search = page.get_by_label("Search the timeline")
        search.press_sequentially("aten::addmm")
        search.press("Enter")
        page.wait_for_selector(".panel h2:text-is('aten::addmm')")
        assert "step 5" in page.inner_text(".panel") and canvas.screenshot() != before
        query = "select count(*) from events where name = 'aten::addmm' and rank = 2 and step = 5"
        count = steplens.open(DEMO).sql(query).item()
        page.get_by_text(f"1 of {count}").wait_for()
        assert page.evaluate("keysSeen") == []
        assert (
            "no capture 99"
            in ask_kernel({"id": 1, "route": "tracks", "parameters": {"part": 99}})["error"]
        )
    finally:
        channel.stop_channels()


def test_plans_and_predictions_lead_with_their_commands_headline(logs, tmp_path, cli):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    model = cluster.ModelSpec.from_config(tmp_path)
    training = cluster.Training(seq_len=128, global_batch=2)
    serving = cluster.Serving(input_len=64, output_len=8)
    plan = ("plan", tmp_path, "--on", "2xh100")
    for result, command in [
        (cluster.plan("2xh100", model, training), (*plan, "--seq-len=128", "--global-batch=2")),
        (
            cluster.plan_serving("2xh100", model, serving),
            (*plan, "--serve", "--input-len=64", "--output-len=8"),
        ),
        (
            cluster.predict(steplens.open(logs / "pair/old"), "h100"),
            ("predict", logs / "pair/old", "--on", "h100"),
        ),
    ]:
        assert cli(*command).out.splitlines()[0] in result._repr_html_()


def test_a_timeline_that_cannot_be_says_why(logs, monkeypatch):
    run = steplens.open(logs / "gpu")
    for arguments, cause in [
        ({"rank": 7}, "no rank 7"),
        ({"steps": 99}, "no step 99"),
        ({"height": 0}, "height"),
    ]:
        with pytest.raises(steplens.SteplensError, match=cause):
            run.timeline(**arguments)
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(steplens.SteplensError, match=r"steplens\[notebook\]"):
        run.timeline()
