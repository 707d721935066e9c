import pytest

from glue_ray_magics.cluster.kernel.distributed_magic import Options, parse_options
from glue_ray_magics.link.errors import SettingError

pytestmark = pytest.mark.no_ray


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        (" runs/first", "runs/first"),
        ("=runs/first", "runs/first"),
        (" s3://bucket/rate=0.1/run#2", "s3://bucket/rate=0.1/run#2"),
        (' "my runs/a = b #2"', "my runs/a = b #2"),
        ("='my runs'", "my runs"),
        (" ann's", "ann's"),
        (" '--odd'", "--odd"),
    ],
)
def test_a_checkpoint_path_is_kept_as_typed(typed, path):
    assert parse_options(f"--checkpoint{typed}") == Options(checkpoint=path)
    line = f"--workers=2 --checkpoint{typed} --max-restarts 0  # --stop, it's late"
    assert parse_options(line) == Options(workers=2, checkpoint=path, max_restarts=0)


@pytest.mark.parametrize(
    "typed", ["", "=", " ''", " ' '", " --restart", "= --restart", "  # later", ' "open', " 'a'b"]
)
def test_a_missing_checkpoint_path_is_refused(typed):
    with pytest.raises(SettingError, match="--checkpoint needs a folder or an s3:// URL"):
        parse_options(f"--checkpoint{typed}")


def test_restarts_are_counted_in_whole_numbers():
    assert parse_options("").max_restarts == 3
    assert parse_options("--max-restarts=10#enough").max_restarts == 10
    with pytest.raises(SettingError, match="--max-restarts needs a whole number of at least 0"):
        parse_options("--max-restarts -1")


def test_gpus_are_whole_or_a_share_of_one():
    typed = ["2", "1.0", "0", "0.25", ".5"]
    assert [parse_options(f"--gpus {each}").gpus for each in typed] == [2, 1, 0, 0.25, 0.5]
    for each in ("1.5", "0.001", "nan", "1e-1", "half", ""):
        with pytest.raises(SettingError, match="--gpus needs a whole number, or a share"):
            parse_options(f"--gpus {each}")


def test_the_minimum_is_not_above_the_number_of_workers():
    assert parse_options("--workers 4 --min-workers=2") == Options(workers=4, min_workers=2)
    with pytest.raises(SettingError, match="--min-workers 3 is more than --workers 2"):
        parse_options("--min-workers 3 --workers 2")
