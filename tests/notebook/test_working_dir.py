"""The notebook's files on a session. tests/contract/test_transfers.py adds Ray's workers."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import boto3
import pytest
from moto import mock_aws

from glue_ray_magics.cluster.folder_copies import remove_unchanged_copies
from glue_ray_magics.cluster.kernel.transfers import session_folders
from glue_ray_magics.cluster.variable_names import WORKING_DIR
from glue_ray_magics.link.errors import SessionLostError, TransferError
from glue_ray_magics.notebook.files import file_sets
from glue_ray_magics.notebook.files.folder_scan import scan_folder
from glue_ray_magics.notebook.files.working_dir import SessionFiles
from glue_ray_magics.settings.settings import Settings
from tests.support.transfers import NearSession

pytestmark = pytest.mark.no_ray


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def names_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)) for path in files} - {".glue-ray-copies.json"}


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def tarred(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


class Notebook:
    def __init__(self, folder, is_local):
        self.project, self.home = folder / "my project", folder / "session"
        self.project.mkdir()
        self.settings = Settings({})
        self.session = NearSession()
        self.files = SessionFiles(self.settings, self.session, is_local)
        self.notices = []

    def run(self, code="", show="None"):
        self.notices = self.files.before_cell()
        exec(code, self.session.user_ns)
        return eval(show, self.session.user_ns)

    def use(self, files):
        write(self.project, files)
        self.settings.assign("working_dir", str(self.project))


@pytest.fixture
def make_notebook(tmp_path, monkeypatch):
    (tmp_path / "session").mkdir()
    monkeypatch.chdir(tmp_path / "session")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(session_folders, "_tell_workers", lambda changes: None)
    yield lambda is_local: Notebook(tmp_path, is_local)
    for name in [name for name in sys.modules if name.startswith(("kit", "top"))]:
        del sys.modules[name]


@pytest.fixture(params=[True, False], ids=["local", "remote"])
def notebook(request, make_notebook):
    return make_notebook(request.param)


@pytest.fixture
def remote(make_notebook):
    return make_notebook(False)


def test_nothing_set_or_changed_makes_no_call(notebook):
    notebook.run()
    assert notebook.session.methods == []
    notebook.use({"kit.py": "", "data/rows.csv": "1,2"})
    assert notebook.run("import kit", "open('data/rows.csv').read()") == "1,2"
    notebook.session.methods.clear()
    notebook.run()
    assert (notebook.session.methods, notebook.notices) == ([], [])


def test_a_change_reaches_the_modules_and_names_that_came_from_it(notebook):
    notebook.use(
        {
            "kit/__init__.py": "from .maths import scale",
            "kit/maths.py": "from kit.config import RATE\ndef scale(n): return n * RATE",
            "kit/config.py": "RATE = 2\nNAME = 'same'",
            "kit_other.py": "state = []",
        }
    )
    notebook.run("from kit import scale as f\nfrom kit.config import *\nimport kit_other")
    notebook.run("kit_other.state.append(1)")
    config = notebook.project / "kit/config.py"
    for rate in (3, 4):
        before = config.stat()
        config.write_text(f"RATE = {rate}\nNAME = 'same'")
        os.utime(config, ns=(before.st_atime_ns, before.st_mtime_ns + 1))  # within the second
        assert notebook.run(show="f(10), kit_other.state") == (10 * rate, [1])
        assert notebook.notices[0] == "Reloaded kit.config, kit.maths, kit."
        assert notebook.notices[-1].startswith("kit/config.py changed. New tasks and actors get")
        if rate == 3:
            assert notebook.notices[1].startswith("Stale, if taken from kit.config: RATE.")


def test_a_module_that_cannot_be_reloaded_is_named_stale_and_stays_whole(notebook):
    notebook.use({"kit.py": "A = B = 1"})
    notebook.run("import kit")
    write(notebook.project, {"kit.py": "A = 2\nraise SystemExit('no')"})
    assert notebook.run(show="kit.A, kit.B") == (1, 1)
    assert notebook.notices[0] == "kit is stale: reloading it raised SystemExit: no"
    write(notebook.project, {"kit.py": "A = B = 3"})
    assert notebook.run(show="kit.A, kit.B") == (3, 3)
    (notebook.project / "kit.py").unlink()
    notebook.run()
    assert notebook.notices[0].startswith("kit is stale: its file is gone")


def test_the_folder_can_be_changed_and_given_up(notebook, tmp_path):
    notebook.use({"kit.py": "WHERE = 'first'"})
    notebook.run("import kit, os")
    write(tmp_path / "second", {"kit.py": "WHERE = 'second'"})
    notebook.settings.assign("working_dir", str(tmp_path / "second"))
    assert notebook.run("import kit", "kit.WHERE") == "second"
    notebook.settings.assign("working_dir", None)
    assert notebook.run(show="os.getcwd(), os.listdir()") == (str(notebook.home), [])
    assert notebook.notices == ["Stale until imported again: kit."]
    assert names_in(notebook.project) == {"kit.py"}


def test_only_changes_are_sent_and_only_copies_removed(remote):
    remote.use({"same": "1", "edited": "1", "old/gone": "1", "log": "1", "was_file": "1"})
    remote.run("open('result', 'w').close(); f = open('log', 'a'); f.write('more'); f.close()")
    untouched = (remote.home / "same").stat().st_ino
    shutil.rmtree(remote.project / "old")
    for name in ("log", "was_file"):
        (remote.project / name).unlink()
    write(remote.project, {"same": "1", "edited": "2", "was_file/now_folder": "1"})

    assert remote.run(show="open('edited').read()") == "2"
    assert names_in(remote.home) == {"same", "edited", "log", "result", "was_file/now_folder"}
    assert (remote.home / "same").stat().st_ino == untouched
    remove_unchanged_copies(remote.home)
    assert sorted(os.listdir(remote.home)) == ["log", "result"]


def test_a_failed_update_is_tried_again(remote):
    def cut(method, arguments, call):
        if method == "transfer.put":
            raise SessionLostError("gone")
        return call()

    remote.use({"kit.py": "A = 1"})
    working, remote.session.meddle = remote.session.meddle, cut
    with pytest.raises(SessionLostError):
        remote.run()
    assert os.listdir(remote.home) == []
    remote.session.meddle = working
    assert remote.run("import kit", "kit.A") == 1


def test_a_folder_that_is_too_large_is_refused_at_once(remote):
    remote.use({"kit.py": ""})
    with (remote.project / "rows.bin").open("wb") as sparse:
        sparse.truncate(file_sets.MAX_SET_BYTES + 1)
    with pytest.raises(TransferError, match=r"200\.0 MiB.*rows\.bin.*\.gitignore"):
        remote.run()
    assert remote.session.methods == []


def test_secrets_and_litter_are_left_out(tmp_path):
    left_out = [".env", "sub/.env.local", ".git/config", "venv/pyvenv.cfg", "__pycache__/a.pyc"]
    write(tmp_path, dict.fromkeys([*left_out, "venv/lib/a.py", "sub/a.py"], ""))
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    (tmp_path / "broken").symlink_to("nowhere")
    assert [name for name, _ in scan_folder(tmp_path)] == ["sub/a.py"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_gitignore_files_of_the_whole_repository_count(tmp_path, encoding):
    rules = {
        ".gitignore": "*.log\r\n/app/secret\r\n/top\r\nbuild/\r\nbad\\\r\n",
        ".git/info/exclude": "mine*",
        "app/.gitignore": "data/*\n!data/small.csv\n# *.py\n/only_here",
        "app/sub/.gitignore": "!keep.log",
    }
    kept = ["a.py", "top", "data/small.csv", "sub/keep.log", "sub/only_here", "sub/build"]
    ignored = ["a.log", "secret", "build/x", "data/big.csv", "only_here", "sub/b.log", "mine.txt"]
    write(tmp_path, {name: text.encode(encoding) for name, text in rules.items()})
    write(tmp_path / "app", dict.fromkeys(kept + ignored, ""))
    found = {name for name, _ in scan_folder(tmp_path / "app")}
    assert found == {*kept, ".gitignore", "sub/.gitignore"}
    assert [name for name, _ in scan_folder(tmp_path / "app/build")] == ["x"]
    if encoding == "utf-8" and shutil.which("git"):
        subprocess.run(["git", "init", "-q", "--template="], cwd=tmp_path, check=True)
        command = ["git", "-c", "core.excludesFile=", "ls-files", "-o", "--exclude-standard"]
        assert found == set(
            subprocess.check_output(command, cwd=tmp_path / "app", text=True).split()
        )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("kit.py", "A = 1"),
        ("kit/__init__.py", "A = 1"),
        ("lib/kit.py", "A = 1"),
        ("flat.zip", zipped({"kit.py": "A = 1", "other.py": ""})),
        ("package.ZIP", zipped({"kit/": "", "kit/__init__.py": "A = 1"})),
        ("windows.zip", zipped({"kit\\__init__.py": "A = 1"})),
        ("wrapped.zip", zipped({"top/kit/__init__.py": "A = 1", "__MACOSX/top/._kit": ""})),
        ("kit-1-py3-none-any.whl", zipped({"kit.py": "A = 1", "kit-1.dist-info/METADATA": ""})),
        ("kit-1.0.tar.gz", tarred({"./kit-1.0/kit.py": "A = 1"})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_extra_py_files_of_every_shape_can_be_imported(notebook, name, content):
    write(notebook.project, {name: content})
    notebook.settings.assign("extra_py_files", [str(notebook.project / name.partition("/")[0])])
    assert notebook.run("import kit", "kit.A") == 1
    assert os.listdir(notebook.home) == []


def test_an_extra_file_that_changes_is_reloaded(notebook):
    notebook.settings.assign("extra_py_files", [str(notebook.project / "kit.py")])
    for value in (1, 2):
        write(notebook.project, {"kit.py": f"A = {value}"})
        assert notebook.run("import kit", "kit.A") == value


def test_workers_prefer_the_working_folder_to_the_notebooks(tmp_path):
    write(tmp_path, {"project/kit.py": "A = 1", "project/json/rows": "", "kit.py": "A = 2"})
    code = f"""if True:
        import sys
        from glue_ray_magics.cluster.nodes.worker_folder import enter_working_dir
        enter_working_dir()
        sys.path.insert(0, {str(tmp_path)!r})
        import json, kit
        print(json.dumps(kit.A))
    """
    variables = {**os.environ, WORKING_DIR: str(tmp_path / "project")}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables) == b"1\n"


def test_glue_arguments_fetch_from_s3_once(notebook):
    with mock_aws():
        bucket = boto3.resource("s3", region_name="us-east-1").create_bucket(Bucket="demo")
        bucket.put_object(Key="a/kit.zip", Body=zipped({"top/kit.py": "A = 1"}))
        bucket.put_object(Key="work.zip", Body=zipped({"w/rows.csv": "1,2", "w/kit_b.py": "B = 2"}))
        notebook.settings.configure(
            {"--s3-py-modules": "s3://demo/a/kit.zip", "--working-dir": "s3://demo/work.zip"}
        )
        notebook.run("import kit, kit_b")
        bucket.objects.delete()
        assert notebook.run(show="kit.A, kit_b.B, open('rows.csv').read()") == (1, 2, "1,2")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.py", None, "Cannot read .*absent.py: No such file"),
        ("cut.zip", zipped({"kit.py": "A = 1"})[:-30], "cut.zip cannot be unpacked"),
        ("page.tar.gz", "<html>", "page.tar.gz cannot be unpacked"),
        ("escape.zip", zipped({"../kit.py": ""}), "would lie outside"),
        ("escape.tgz", tarred({"/kit.py": ""}), "would lie outside"),
        ("large.zip", zipped({"zeros": bytes(2000)}), "more than a session takes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(remote, monkeypatch, name, content, message):
    monkeypatch.setattr(file_sets, "MAX_SET_BYTES", 1000)
    write(remote.project, {name: content} if content else {})
    remote.settings.assign("extra_py_files", [str(remote.project / name)])
    with pytest.raises(TransferError, match=f"(?s){message}.*%extra_py_files"):
        remote.run()
    assert remote.session.methods == []
