"""Runs every example in the docs, and checks that nothing public is left out of them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import steplens
from scripts.update_docs import updated_pages
from steplens.readers.rules import TraceRules
from tests import test_public_surface as surface
from tests.record.test_record import TRAINING
from tests.traces import DEMO, kernel, training, write

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HOW_TOS = sorted((ROOT / "docs" / "how-to").glob("*.md"))
ALL_TEXT = "\n".join(page.read_text("utf-8") for page in PAGES)


# These need processes or files of their own, so each package's tests run their examples.
TESTED_ELSEWHERE = {
    "metrics",
    "monitoring",
    "sharding",
    "checkpoints",
    "checkpoint-sources",
    "quantized-weights",
    "adapters",
    "tensor-maps",
    "model-conversion",
    "weight-sync",
    "clusters",
    "extending",
    "remote",
    "experts",
    "xla",
}


def blocks(language):
    text = "\n".join(p.read_text("utf-8") for p in PAGES if p.stem not in TESTED_ELSEWHERE)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def toml_with(words):
    return next(block for block in blocks("toml") if words in block)


COMMANDS = [
    line
    for block in blocks("sh")
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("steplens ")
]


@pytest.fixture(scope="module")
def demo_baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPLENS_CACHE", str(folder / "cache"))
        steplens.baseline(DEMO, folder / "baseline.json")
    return folder / "baseline.json"


@pytest.fixture
def users_folder(tmp_path, monkeypatch, demo_baseline):
    shutil.copytree(DEMO, tmp_path / "traces")
    for folder, steps in (("before", 3), ("before2", 4)):
        write(tmp_path / folder / "rank0.json", training(steps))
    shutil.copy(demo_baseline, tmp_path)
    (tmp_path / "rules.toml").write_text(toml_with("[[kernel]]"))
    own_kernels = [kernel("mylib::ring_exchange", 91, 2), kernel("nccl_checksum", 94, 2)]
    write(tmp_path / "gpu-traces" / "rank0.json", [*training(), *own_kernels])
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("line", COMMANDS)
def test_commands(users_folder, cli, line):
    if line.startswith("steplens baseline"):
        Path("baseline.json").unlink()
    outcome = cli(*shlex.split(line, comments=True)[1:])
    assert outcome.code == 0 and outcome.out, outcome.err


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split("\n")[0])
def test_python(users_folder, code):
    if "torch" in code:
        pytest.importorskip("torch")
        shutil.rmtree("traces")
    exec(code, {})
    assert steplens.open("traces").steps()["complete"].all()


@pytest.mark.slow
def test_the_ci_job(users_folder):
    """Its own lines, but for installing and commenting."""
    pytest.importorskip("torch")
    Path("train.py").write_text(TRAINING.replace("STEPS", "40").replace("step + 1", "8"))
    scripts = re.findall(r"run: (.*steplens .*)", blocks("yaml")[0])
    scripts.insert(1, re.search(r"`(steplens baseline runs.*?)`", ALL_TEXT)[1])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for script in scripts:
        subprocess.run(["bash", "-ec", script], check=True, env=os.environ | {"PATH": path})
    comment = Path("comment.md").read_text("utf-8")
    assert comment.startswith("### Same") and "in 3 runs" in comment and "Gate passed" in comment


def test_the_example_rules_do_what_they_say(users_folder):
    rules = TraceRules.load("rules.toml")
    assert rules.collective("void mylib::ring_exchange<4>(float*)").operation == "all_gather"
    assert rules.collective("nccl_checksum_kernel") is None


def test_the_example_device(users_folder, cli):
    Path("device.toml").write_text(toml_with("bandwidth_gb_s"))
    rows = cli("roofline", "traces", "--device", "device.toml", "--json").json["rows"]
    assert {row["peak_tflops"] for row in rows if row["name"] == "aten::mm"} == {50}


def test_generated_parts_are_current():
    for path, text in updated_pages().items():
        assert path.read_text("utf-8") == text, "run scripts/update_docs.py"


def test_everything_public_is_documented():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    words = {flag for flags in surface.flags_by_command().values() for flag in flags}
    words |= {re.sub("^(mean|typical)_", "", f) for f in " ".join(surface.FIELDS.values()).split()}
    words |= {*" ".join(surface.NESTED_FIELDS.values()).split(), *surface.CAUSES.split()}
    words |= set(" ".join([*surface.COMPARE.values(), *surface.COMPARE_WORDS.values()]).split())
    words |= {f"change.{name}" for name in surface.COMPARISON.split() if name != "notes"}
    words |= {f"`{kind}`" for kind in surface.FINDINGS.split()}
    words |= {f"run.{method}(" for method in surface.METHODS}
    words |= set(re.findall(r"\bSTEPLENS_[A-Z_]+", source))
    assert [word for word in words if word not in ALL_TEXT] == []


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    """Yields the file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        yield (page.parent / path if path else page), anchor


def test_links_lead_somewhere():
    broken = [
        (page.name, target.name, anchor)
        for page in [*PAGES, *HOW_TOS, ROOT / "CHANGELOG.md"]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {*others, *HOW_TOS} - {target for target, _ in links(readme)} == set()


def test_user_pages_name_no_source_module():
    """Modules are private and may move. Only the pages for developers describe them."""
    for page in [*PAGES, *HOW_TOS]:
        if page.stem not in {"architecture", "extending"}:
            assert re.findall(r"steplens/\S*\.py\b", page.read_text("utf-8")) == [], page.name
