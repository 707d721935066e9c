"""Opens a notebook in JupyterLab, in headless Chromium."""

import contextlib
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.notebook import kernel_environment, wait_until

PREFIX = "/user/me/"
_KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
_SETTINGS = {
    # Every cell is then in the page, also those that are scrolled out of view.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false"},
}


class Lab:
    def __init__(self, page):
        self.page = page

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def editor(self, index):
        return self.cell(index).locator(".cm-content")

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea").first

    def run(self, index):
        self.editor(index).click()
        self.page.keyboard.press("Control+Enter")
        self.page.wait_for_timeout(500)
        return self.output(index)

    def reload(self):
        """Save and reload, and wait until the new page is connected to the kernel."""
        self.page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        self.page.reload()
        self.page.wait_for_function(f"{_KERNEL}?.connectionStatus === 'connected'")

    def restart_kernel(self):
        self.page.evaluate(f"{_KERNEL}.restart()")
        self.page.get_by_text("Glue Ray | Idle").wait_for()

    def use_theme(self, name):
        command = "name => jupyterapp.commands.execute('apputils:change-theme', {theme: name})"
        self.page.evaluate(command, name)
        self.page.wait_for_timeout(3000)


@contextlib.contextmanager
def _server(folder, variables):
    with tempfile.TemporaryDirectory() as own:
        token = secrets.token_hex()
        for plugin, values in _SETTINGS.items():
            file = Path(own, "lab/user-settings/@jupyterlab", f"{plugin}.jupyterlab-settings")
            file.parent.mkdir(parents=True)
            file.write_text(json.dumps(values))
        variables = {
            **dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR"), own),
            "JUPYTER_TOKEN": token,
            "JUPYTERHUB_SERVICE_PREFIX": PREFIX,
            **variables,
        }
        command = [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
            *("--ip=127.0.0.1", "--port=0", f"--ServerApp.base_url={PREFIX}", "--log-level=ERROR"),
            *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--expose-app-in-browser",
        ]
        with subprocess.Popen(command, cwd=folder, env=kernel_environment(variables)) as server:
            try:
                about = Path(own, f"jpserver-{server.pid}.json")
                wait_until(lambda: about.exists() and about.stat().st_size, 120, "JupyterLab")
                yield json.loads(about.read_text())["url"], token
            finally:
                server.terminate()


@contextlib.contextmanager
def open_jupyterlab(path, variables, size=(1100, 1300)):
    from playwright.sync_api import sync_playwright

    with _server(path.parent, variables) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": size[0], "height": size[1]})
        page.set_default_timeout(90_000)
        page.goto(f"{url}doc/tree/{path.name}?token={token}")
        # A cell that is run before this is ignored.
        page.get_by_text("Glue Ray | Idle").wait_for()
        try:
            yield Lab(page)
        finally:
            browser.close()
