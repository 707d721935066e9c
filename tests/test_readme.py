"""The manual's snippets, and the links between its pages."""

import importlib.util
import re

import pytest

from glue_ray_magics.common.long_errors import MOST_CHARACTERS
from glue_ray_magics.settings import argument_limits
from glue_ray_magics.transfer.chunks import MAX_TRANSFER_BYTES
from glue_ray_magics.transfer.file_trees import MAX_FILES
from tests.support.manual import ROOT, snippets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_snippets(notebook, page):
    for cell in snippets(page):
        notebook.run(cell)


@pytest.mark.full
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_the_quick_start_trains_a_model_in_keras_and_in_pytorch(open_notebook):
    notebook = open_notebook()
    run_snippets(notebook, "README.md")
    losses = notebook.evaluate("history.history['loss']")
    assert losses[-1] < losses[0] / 2
    assert notebook.evaluate("(net(rows).ravel() - rows.sum(1)).abs().mean().item()") < 0.2


@pytest.mark.soak
def test_the_page_on_transfers_moves_what_it_says(open_notebook, tmp_path):
    (tmp_path / "rows.csv").write_text("1,2")
    (tmp_path / "project").mkdir()
    notebook = open_notebook()
    run_snippets(notebook, "docs/transfers.md")
    assert notebook.run("%%local\ntotals.to_dict()").value == "{'jam': 4.5, 'tea': 6.5}"
    assert (tmp_path / "results/rows.csv").read_text() == "1,2"
    assert notebook.evaluate("os.getcwd()", "import os") == str(tmp_path / "project")


@pytest.mark.no_ray
@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("glue.md", f"{argument_limits.MAX_ARGUMENT_BYTES:,} bytes each"),
        ("glue.md", f"{argument_limits.MAX_LOCAL_BYTES:,} in all"),
        ("glue.md", f"{argument_limits.MAX_CLUSTER_BYTES:,} bytes in all"),
        ("troubleshooting.md", f"at most {MOST_CHARACTERS:,} characters"),
        ("transfers.md", f"at most {MAX_TRANSFER_BYTES // 2**30} GiB and {MAX_FILES:,} files"),
    ],
)
def test_the_manual_states_the_limits_that_the_code_has(page, words):
    assert words in (ROOT / "docs" / page).read_text(encoding="utf-8")


@pytest.mark.no_ray
def test_the_source_names_only_files_that_exist():
    named = re.compile(r"\b(?:tests|docs|cluster|notebook|link)(?:/[a-z_-]+)+\.(?:py|md)\b")
    for module in (ROOT / "glue_ray_magics").rglob("*.py"):
        for path in named.findall(module.read_text()):
            assert (ROOT / path).exists() or (ROOT / "glue_ray_magics" / path).exists(), module


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.no_ray
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
