import os
import shutil
import stat
from types import SimpleNamespace

import pytest
from IPython import display

from glue_ray_magics.link.calls import Answer
from glue_ray_magics.link.errors import SessionLostError, SettingError, TransferError
from glue_ray_magics.notebook.files import transfer_progress
from glue_ray_magics.transfer import chunks
from tests.support.transfers import Host, NearSession

pytestmark = pytest.mark.no_ray

TREE = {"a.txt": b"one", "empty": b"", "sub dir/é.bin": bytes(range(256)) * 40}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Relative paths lie in `there`, the receiver's folder, whichever way files go."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    (tmp_path / "there").mkdir()
    monkeypatch.chdir(tmp_path / "there")
    write(tmp_path / "data", TREE)
    return Host(NearSession())


@pytest.fixture(params=["upload", "download"])
def copy(request, host):
    return getattr(host, request.param)


@pytest.mark.parametrize(
    ("argument", "name"),
    [
        ("../data/a.txt", "a.txt"),
        ("../data/a.txt b.txt", "b.txt"),
        ("../data/a.txt new/", "new/a.txt"),
        ("../data/a.txt 'new folder/b c.txt'", "new folder/b c.txt"),
        ("../data/a.txt existing", "existing/a.txt"),
        ("../data", "data/a.txt"),
        ("../data/ .", "data/a.txt"),
        ("../data existing", "existing/a.txt"),
        ("../data existing/", "existing/data/a.txt"),
    ],
)
def test_where_things_go_also_when_run_twice(copy, tmp_path, argument, name):
    os.mkdir("existing")
    copy(argument)
    first = read(tmp_path / "there")
    copy(argument)
    assert first[name] == b"one"
    assert read(tmp_path / "there") == first


def test_a_folder_arrives_whole(copy, tmp_path, capsys):
    source, target = tmp_path / "data", tmp_path / "there/data"
    (source / "hollow").mkdir()
    (source / "a.txt").chmod(0o4755)
    (source / "link").symlink_to("a.txt")
    (source / "broken").symlink_to("nowhere")
    (source / "loop").symlink_to(".")
    os.mkfifo(source / "pipe")
    write(target, {"a.txt": b"old", "mine.txt": b"kept"})
    copy("../data")
    assert read(target) == {**TREE, "link": b"one", "mine.txt": b"kept"}
    assert (target / "hollow").is_dir()
    assert stat.S_IMODE((target / "a.txt").stat().st_mode) == 0o755
    assert (target / "a.txt").stat().st_mtime_ns == (source / "a.txt").stat().st_mtime_ns
    assert "Left out, as neither file nor folder: broken, loop, pipe." in capsys.readouterr().out


def test_a_file_that_both_sides_see_is_left_alone(copy, host, tmp_path):
    write(tmp_path / "there", {"same.txt": b"x"})
    before = os.stat("same.txt").st_ino
    copy("same.txt")
    assert os.stat("same.txt").st_ino == before


def test_a_cut_transfer_leaves_the_old_files_and_no_litter(copy, host, tmp_path):
    def cut(method, arguments, call):
        if arguments.get("chunk") == 8:
            raise SessionLostError("gone")
        return call()

    write(tmp_path / "there/data", {"a.txt": b"old"})
    host.session.meddle = cut
    with pytest.raises(SessionLostError):
        copy("../data")
    assert read(tmp_path / "there") == {"data/a.txt": b"old"}


def test_what_a_killed_receiver_left_goes_with_a_later_transfer(copy):
    for name in (".glue-ray-partial-old", ".glue-ray-partial-running"):
        os.mkdir(name)
    os.utime(".glue-ray-partial-old", (0, 0))
    copy("../data/a.txt")
    assert sorted(os.listdir()) == [".glue-ray-partial-running", "a.txt"]


def test_a_file_that_changes_on_the_way_is_an_error(copy, host, tmp_path):
    def append(method, arguments, call):
        answer = call()
        (tmp_path / "data/sub dir/é.bin").write_bytes(b"short")
        return answer

    host.session.meddle = append
    with pytest.raises(TransferError, match="changed while it was being sent"):
        copy("../data")
    assert os.listdir() == []


def test_a_file_in_a_folders_way_changes_nothing(copy, tmp_path):
    old = {"a.txt": b"old", "sub dir": b"a file"}
    write(tmp_path / "there/data", old)
    with pytest.raises(TransferError, match="sub dir is a file, and a folder would take its place"):
        copy("../data")
    assert read(tmp_path / "there/data") == old


def test_links_in_the_destination_are_never_written_through(copy, tmp_path):
    write(tmp_path / "outside", {"a.txt": b"mine"})
    os.mkdir("data")
    os.symlink(tmp_path / "outside/a.txt", "data/a.txt")
    os.symlink(tmp_path / "outside", "data/sub dir")
    with pytest.raises(TransferError, match="sub dir is a link"):
        copy("../data")
    os.unlink("data/sub dir")
    copy("../data")
    assert read(tmp_path / "outside") == {"a.txt": b"mine"}


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{tmp}/escaped", "", "a\0b"])
def test_a_download_stays_in_its_destination_whatever_the_session_says(host, tmp_path, name):
    def rename(method, arguments, call):
        answer = call()
        if method == "transfer.download":
            answer.value["entries"][1][0] = name.format(tmp=tmp_path)
        return Answer(*answer)

    host.session.meddle = rename
    with pytest.raises(TransferError, match="would lie outside"):
        host.download("../data")
    assert set(read(tmp_path)) == {f"data/{each}" for each in TREE}


def test_too_much_is_refused_before_any_chunk(copy, host, tmp_path):
    with (tmp_path / "data/huge").open("wb") as sparse:
        sparse.truncate(5 * 2**30)
    with pytest.raises(TransferError, match=r"at least 5\.0 GiB.*at most 4\.0 GiB"):
        copy("../data")
    assert not {"transfer.put", "transfer.get"} & set(host.session.methods)


def test_a_disk_without_room_is_refused_at_once(copy, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100))
    with pytest.raises(TransferError, match="has 100 B free"):
        copy("../data")
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("argument", "error", "message"),
    [
        ("", SettingError, "takes a path"),
        ("my data file", SettingError, "in quotes"),
        ("s3://bucket/key", SettingError, "is a URL"),
        ("absent", TransferError, "There is no .*absent on "),
        ("../data/a.txt ../data/empty/below", TransferError, "Cannot write"),
    ],
)
def test_bad_arguments(copy, argument, error, message):
    with pytest.raises(error, match=message):
        copy(argument)
    assert os.listdir() == []


def test_progress_is_one_display_and_names_stay_text(host, tmp_path, monkeypatch):
    shown = []

    def first(bundle, **options):
        assert not shown
        shown.append(bundle)
        return SimpleNamespace(update=lambda bundle, **options: shown.append(bundle))

    monkeypatch.setattr(display, "display", first)
    monkeypatch.setattr(transfer_progress, "_SECONDS_BETWEEN_UPDATES", 0)
    write(tmp_path, {"<script>": bytes(3072)})
    host.namespace["path"] = "../<script>"
    host.upload("{path}")
    assert shown[-2]["text/plain"].startswith("Uploading ../<script>: 3.0 KiB of 3.0 KiB")
    assert shown[-1]["text/plain"].endswith("on the session (3.0 KiB).")
    assert not any("<script>" in bundle["text/html"] for bundle in shown)
