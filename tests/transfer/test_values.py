import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glue_ray_magics.cluster.kernel.transfers import open_transfers
from glue_ray_magics.link.errors import SessionLostError, SettingError, TransferError
from glue_ray_magics.transfer import chunks, values
from glue_ray_magics.transfer.chunks import Memory, Sink, Source
from tests.support.transfers import REPOSITORY, FarSession, Host, NearSession

pytestmark = pytest.mark.no_ray

OLD_PYTHON = REPOSITORY / ".venvs/ray24/bin/python"
IMPORTS = "import datetime as dt, decimal, numpy as np, pandas as pd, pyarrow as pa"
DAYS = "pd.date_range('2024-03-30', periods=3, tz='Europe/Paris', name='day')"
SAMPLES = [
    "{'a': [1, 2.5, None], (1, 2): {b'x', 'é'}, 'on': dt.date(2024, 2, 29)}",
    "[decimal.Decimal('1.10'), 2**80, range(3), bytearray(70_000), b'x' * 70_000]",
    "np.arange(60_000.0).reshape(200, 300)",
    "np.arange(60_000).reshape(200, 300).T",
    "np.arange(60_000).reshape(20, 30, 100).transpose(1, 0, 2)[::2, :, ::-3]",
    "np.broadcast_to(np.arange(3), (4, 3))",
    "np.array(7, '>i2')",
    "np.zeros((0, 3), 'f4')",
    "np.array(['2024-01-01', 'NaT'], 'M8[D]')",
    "np.array([(1, 'ab')], [('n', 'i4'), ('text', 'U2')])",
    "np.array([{'a': 1}, None, 'x'], object)",
    "np.ma.masked_array([1, 2], [False, True])",
    "[np.float32(1.5), np.bool_(True), np.str_('x')]",
    "pa.table({'n': [1, None], 'words': [['a'], []]}).slice(1)",
    "pa.array([1.5, None])",
    "pd.DataFrame()",
    "pd.DataFrame(index=['a', 'b'])",
    "pd.DataFrame({'n': [1, 2], 'x': [0.5, None], 'text': ['é', None], 'ok': [True, False]})",
    "pd.DataFrame([[1, 2.0, 'c']], columns=[7, 7, ('a', 1)])",
    "pd.DataFrame({'mixed': [1, 'a', None], 'lists': [[1], [], [2, 3]], 'c': [1j, 2j, 3j]})",
    "pd.DataFrame({'n': range(4)}, index=[1, 1, 0, 5]).iloc[::2]",
    "pd.DataFrame({'a': [1, 1, 2], 'b': list('xyx'), 'v': 1.0}).groupby(['a', 'b']).agg(['sum'])",
    f"pd.DataFrame({{'at': {DAYS}, 'gap': pd.to_timedelta([1, 2, None], 's')}}, index={DAYS})",
    "pd.Series([1, 2], pd.date_range('2024-01-31', periods=2, freq=pd.offsets.MonthEnd()))",
    "pd.Series(pd.Categorical(['lo', None, 'hi'], ['lo', 'mid', 'hi'], True), name=('a', 1))",
    "pd.Series(1, pd.date_range('2024-01-01', periods=3, freq='B'))",
    "pd.Series(1, pd.timedelta_range('1s', periods=3, freq='15min'))",
    "[pd.DateOffset(months=2), pd.offsets.CDay(holidays=['2024-01-01'])]",
    "pd.cut(pd.Series([1, 5, 9]), [0, 4, 10])",
    "pd.Series([2**60 + 1, None], dtype='Int64')",
    "pd.Series([True, None], dtype='boolean')",
    "pd.Series(['a', None], dtype='string')",
    "pd.Series([1, None], dtype=pd.ArrowDtype(pa.int32()))",
    "pd.Series(pd.arrays.SparseArray([0, 0, 3]))",
    "pd.Series([1, 2], pd.period_range('2024', periods=2, freq='Y'))",
    "pd.Series(pd.period_range('2024', periods=2, freq=pd.offsets.Hour(2)))",
    "[pd.Timestamp('2024-10-27 01:30:00.000000001', tz='Europe/Paris'), pd.Timedelta('1s')]",
    "[pd.NaT, pd.NA, pd.Period('2024Q1'), pd.Interval(1, 2)]",
]
CHECK = """
def check(got, expected):
    assert type(got) is type(expected), (type(got), type(expected))
    if isinstance(got, (pd.DataFrame, pd.Series)):
        same = getattr(pd.testing, f"assert_{'frame' if got.ndim == 2 else 'series'}_equal")
        # pandas 2 gave times other units than nanoseconds, and empty axes another type.
        loose = got.empty or "64[" in f"{got.index.dtype}{got.dtypes}"
        same(got, expected, check_exact=not loose, check_dtype=not loose,
             check_index_type=not loose, **{"check_column_type": False} if got.empty else {})
    elif isinstance(got, np.ndarray):
        assert (got.dtype, got.shape, got.flags.writeable) == (expected.dtype, expected.shape, True)
        assert got.tolist() == expected.tolist()
    elif isinstance(got, list):
        assert all(a is b or (type(a), a) == (type(b), b) for a, b in zip(got, expected))
    else:
        assert got == expected
"""
LOCAL = {}
exec(IMPORTS + CHECK, LOCAL)


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 50_000)
    return Host(NearSession())


@pytest.fixture(scope="module")
def old_session():
    if not OLD_PYTHON.exists():
        pytest.skip("needs .venvs/ray24, which `make setup-full` builds")
    session = FarSession(OLD_PYTHON)
    session.run(IMPORTS + CHECK)
    yield session
    session.close()


@pytest.mark.parametrize("same_versions", [True, False])
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_value_makes_the_round_trip(host, monkeypatch, sample, same_versions):
    monkeypatch.setattr(values._Pickler, "_differs", lambda *_: not same_versions)
    host.namespace["x"] = eval(sample, LOCAL)
    host.push("x")
    del host.namespace["x"]
    host.pull("x")
    LOCAL["check"](host.namespace["x"], eval(sample, LOCAL))


@pytest.mark.full
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_value_crosses_to_and_from_old_python_numpy_and_pandas(old_session, sample):
    host = Host(old_session)
    host.namespace["x"] = eval(sample, LOCAL)
    host.push("x")
    old_session.run(f"y = {sample}\ncheck(x, y)")
    host.pull("y")
    got, expected = host.namespace["y"], host.namespace["x"]
    if isinstance(got, (pd.DataFrame, pd.Series)):  # old pandas keeps text as objects
        assert got.to_csv() == expected.to_csv()
    else:
        LOCAL["check"](got, expected)


@pytest.mark.full
def test_code_is_refused_between_python_versions(old_session):
    host = Host(old_session)
    old_session.run("def double(n): return 2 * n")
    with pytest.raises(TransferError, match=r"double.*Python 3\.9 to 3\.\d\d.*%working_dir"):
        host.pull("double")


@pytest.mark.parametrize(
    ("value", "asked"), [("np.ones(3)", 0), ("[pd.Series([1]), pa.array([1]), lambda: 1]", 1)]
)
def test_a_push_asks_for_the_sessions_versions_once_and_only_if_they_matter(host, value, asked):
    host.namespace["x"] = eval(value, LOCAL)
    host.push("x")
    assert host.session.methods.count("transfer.versions") == asked


def test_a_session_that_is_lost_while_values_are_pickled_is_not_blamed_on_them(host):
    def lose(method, arguments, call):
        raise SessionLostError("The session has ended.")

    host.namespace["x"], host.session.meddle = pd.Series([1]), lose
    with pytest.raises(SessionLostError, match=r"^The session has ended"):
        host.push("x")


def test_a_side_without_zlib_ng_has_the_same_checksums():
    code = (
        "import sys; sys.modules['zlib_ng'] = None\n"
        "from glue_ray_magics.transfer.chunks import Memory, Source\n"
        "print(Source([Memory(bytes(range(256)) * 999)]).read(0)[1])"
    )
    ours = Source([Memory(bytes(range(256)) * 999)]).read(0)[1]
    assert int(subprocess.check_output([sys.executable, "-c", code])) == ours


def test_functions_and_classes_from_cells_cross():
    host = Host(FarSession(sys.executable))
    host.session.run("factor = 3\nclass Box:\n def get(self): return 2 * factor\nbox = Box()")
    host.pull("box")
    host.session.close()
    assert host.namespace["box"].get() == 6


def test_values_that_share_go_on_sharing_and_are_copies(host):
    array = np.arange(20_000)
    array.flags.writeable = False
    host.namespace.update(a=array, both=[array, array])
    host.push("a, both")
    there = host.session.user_ns
    there["a"][0] = 9
    assert there["both"][0] is there["both"][1] is there["a"]
    assert array[0] == 0


@pytest.mark.parametrize("magic", ["push", "pull"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (threading.Lock(), "Cannot move bad, a lock"),
        (
            np.broadcast_to(np.zeros(1), 2**32),
            r"32\.0 GiB, and one transfer takes at most 4\.0 GiB",
        ),
        (type("ObjectRef", (), {"__module__": "ray._raylet"})(), r"Move ray\.get\(\) of it"),
        (type("Odd", (), {"__reduce__": lambda _: (int, ("x",))})(), "bad could not be rebuilt"),
        (type("Odd", (), {"__reduce__": lambda _: (__import__, ("kit",))})(), "the module kit"),
    ],
    ids=["unpicklable", "too large", "Ray's", "unloadable", "module missing"],
)
def test_one_bad_value_changes_no_name(host, magic, bad, message):
    sides = [host.namespace, host.session.user_ns]
    sender, receiver = sides if magic == "push" else reversed(sides)
    sender.update(good=2, bad=bad)
    receiver.update(good=1)
    with pytest.raises(TransferError, match=message):
        getattr(host, magic)("good bad")
    assert receiver == {"good": 1}


def test_a_missing_name_says_on_which_side(host):
    with pytest.raises(TransferError, match="no variable x in the notebook's own kernel"):
        host.push("x")
    assert host.session.methods == []
    with pytest.raises(TransferError, match="no variable x or y on the session"):
        host.pull("x y")


@pytest.mark.parametrize("argument", ["", "a.b", "x[0]", "class", "a = 1", "--all"])
def test_what_is_not_a_name_is_refused(host, argument):
    with pytest.raises(SettingError, match=r"%pull .* names of variables"):
        host.pull(argument)


@pytest.mark.parametrize("magic", ["push", "pull"])
class TestOnABadLink:
    @pytest.fixture
    def receiver(self, host, magic):
        sides = [host.namespace, host.session.user_ns]
        sender, receiver = sides if magic == "push" else reversed(sides)
        sender["x"], receiver["x"] = np.arange(50_000), "old"
        return receiver

    def test_every_call_may_be_repeated(self, host, magic, receiver):
        host.session.meddle = lambda method, arguments, call: (call(), call())[1]
        getattr(host, magic)("x")
        assert receiver["x"].tolist() == list(range(50_000))

    def test_a_damaged_chunk_is_sent_again(self, host, magic, receiver):
        seen = set()

        def damage_once(method, arguments, call):
            chunk = (arguments or {}).get("chunk")
            return call() if chunk in seen else (seen.add(chunk), call(flip))[1]

        host.session.meddle = damage_once
        getattr(host, magic)("x")
        assert receiver["x"].tolist() == list(range(50_000))

    def test_lasting_damage_keeps_the_old_value(self, host, magic, receiver):
        host.session.meddle = lambda method, arguments, call: call(flip)
        with pytest.raises(TransferError, match="damaged 3 times"):
            getattr(host, magic)("x")
        assert receiver["x"] == "old"

    def test_a_lost_session_keeps_the_old_value(self, host, magic, receiver):
        def cut(method, arguments, call):
            if (arguments or {}).get("chunk") == 5 or method == "transfer.close":
                raise SessionLostError("gone")
            return call()

        host.session.meddle = cut
        with pytest.raises(SessionLostError):
            getattr(host, magic)("x")
        assert receiver["x"] == "old"

    def test_an_interrupt_ends_it_while_a_call_hangs(self, host, magic, receiver):
        resumed = threading.Event()

        def hang(method, arguments, call):
            if (arguments or {}).get("chunk") == 5:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                resumed.wait()
            return call()

        host.session.meddle = hang
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            getattr(host, magic)("x")
        signal.signal(signal.SIGINT, before)
        resumed.set()
        assert receiver["x"] == "old"
        assert "transfer.close" in host.session.methods


def flip(data):
    return bytes([data[0] ^ 1]) + bytes(data[1:])


def test_a_late_repeat_does_not_undo_a_later_assignment(host):
    calls = []
    host.session.meddle = lambda method, arguments, call: (calls.append(call), call())[1]
    host.namespace["x"] = 1
    host.push("x")
    host.session.user_ns["x"] = 2
    *_, opening, _, commit = calls
    with pytest.raises(TransferError, match="given up"):
        opening()
    commit()
    assert host.session.user_ns["x"] == 2


def test_an_abandoned_transfer_is_let_go(host, monkeypatch):
    monkeypatch.setattr(open_transfers, "ABANDONED_SECONDS", 0.05)
    array = host.session.user_ns["x"] = np.arange(50_000)
    unused = sys.getrefcount(array)
    host.session.call("transfer.pull", {"id": "a", "names": ["x"], "versions": {}})
    deadline = time.monotonic() + 30
    while sys.getrefcount(array) > unused:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    with pytest.raises(TransferError, match="given up"):
        host.session.call("transfer.get", {"id": "a", "chunk": 0})


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.binary(max_size=20), max_size=8), st.data())
def test_chunks_in_any_order_fill_any_layout(pieces, data):
    whole = b"".join(pieces)
    cut = data.draw(st.integers(0, len(whole)))
    parts = [Memory.allocate(size) for size in (0, cut, 0, len(whole) - cut)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_BYTES", 7)
        source, sink = Source([Memory(piece) for piece in pieces]), Sink(parts)
        for chunk in data.draw(st.permutations(range(source.chunk_count))):
            with pytest.raises(TransferError, match="never arrived"):
                sink.require_whole()
            assert sink.write(chunk, *source.read(chunk))
        sink.require_whole()
    assert b"".join(part.view for part in parts) == whole
