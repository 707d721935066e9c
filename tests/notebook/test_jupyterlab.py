"""Real JupyterLab in a real browser, behind a URL prefix as on JupyterHub."""

import re
import shutil

import pytest

from tests.support.jupyterlab import open_jupyterlab
from tests.support.notebook import wait_until, write_notebook

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH"),
]

CELLS = [
    "%number_of_workers 1\nimport time\nprint('still running')\ntime.sleep(600)",
    "import ipywidgets\nsession_slider = ipywidgets.IntSlider(3)\nsession_slider",
    "print('the slider is at', session_slider.value)",
    '%%tags\n{"team": "<script>document.title = 1</script>"}',
    "%status",
    "",
]


def test_output_interrupts_widgets_and_completion(tmp_path, traces):
    playwright = pytest.importorskip("playwright.sync_api")
    expect = playwright.expect
    expect.set_options(timeout=90_000)
    write_notebook(tmp_path / "lab.ipynb", CELLS)
    with open_jupyterlab(tmp_path / "lab.ipynb", traces.variables) as lab:
        expect(lab.run(0)).to_contain_text("still running")
        lab.page.locator("[data-command='notebook:interrupt-kernel']").click()
        expect(lab.output(0)).to_contain_text("KeyboardInterrupt")

        handle = lab.run(1).locator(".noUi-handle")
        handle.click()
        for position in (4, 5):
            handle.press("ArrowRight")
            expect(lab.output(1).locator(".widget-readout")).to_have_text(str(position))
        # Widget messages take another way through Jupyter than cells do.
        lab.page.wait_for_timeout(2000)
        expect(lab.run(2)).to_contain_text("the slider is at 5")

        lab.run(3)
        expect(lab.run(4)).to_contain_text("<script>document.title = 1</script>")
        wait_until(lambda: "Dashboard" in lab.run(4).inner_text(), 90, "the dashboard's link")
        expect(lab.output(4)).to_contain_text(re.compile(r"/user/me/proxy/\d+/"))

        lab.editor(5).click()
        lab.page.keyboard.type("session_sl")

        def completed():
            # JupyterLab gives up on an answer after a second, which the first one can take.
            lab.page.keyboard.press("Tab")
            lab.page.wait_for_timeout(3000)
            offers = lab.page.locator(".jp-Completer-item").all_inner_texts()
            return "session_slider" in " ".join([*offers, lab.editor(5).inner_text()])

        wait_until(completed, 30, "the completion")
    traces.assert_gone()
