import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.inputtransformer2 import TransformerManager
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from glue_ray_magics.notebook.cells.cell_reader import Code, MagicCall, Where, read_cell
from glue_ray_magics.notebook.magics import reference

pytestmark = pytest.mark.no_ray

ON_THE_SESSION = {"distributed", "stacks", "pip", "matplot", "plotly"}
LABELS = [label for name, label in reference.labels().items() if name not in ON_THE_SESSION]
LINE = {label[1:] for label in LABELS if not label.startswith("%%")}
CELL = {label[2:] for label in LABELS if label.startswith("%%")}
STOP = MagicCall("stop_session", "")


def read(text):
    return read_cell(text, LINE, CELL)


def session(source):
    return Code(source, Where.SESSION)


@pytest.mark.parametrize(
    "text", ["", " \n\t", "# a\n\n  # %stop_session", "\ufeff# a", "%%local\n#"]
)
def test_comments_alone_are_nothing(text):
    assert read(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "\n# note\nimport math\r\n",
        's = f("""\n%stop_session\n""")',
        "s = f('''it's \\'''\n%stop_session\n''')",
        "f('a\\\n%stop_session')",
        "x = (7\n%timeout\n)",
        "x = f(7) \\\n%timeout",
        "if done:  # then\n    %stop_session",
        "def f():\n    g()\n\n    %stop_session",
        "plt.plot([3, 1])\n%matplot plt",
        "%plotly fig",
        "%stacks",
        "%pip install toolz",
        "%time f()\n%timeit f()",
        "%load_ext tensorboard\n%tensorboard --logdir logs",
        "%%distributed\n%stop_session",
        "%%bash\necho it's\n%status",
        "%env",
        "%env HOME",
    ],
)
def test_a_cell_without_our_magics_goes_to_the_session_unchanged(text):
    assert read(text) == [session(text)]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("%timeout 3\n\nimport math", [MagicCall("timeout", "3"), session("#\n#\nimport math")]),
        ("print(1)\n%stop_session", [session("print(1)"), STOP]),
        ("f()\r\n%stop_session\r\ng()", [session("f()"), STOP, session("#\n#\ng()")]),
        ("if a:\n    f()\n%stop_session", [session("if a:\n    f()"), STOP]),
        ("f()\n  %stop_session", [session("f()"), STOP]),
        ("!echo it's (\n%stop_session", [session("!echo it's ("), STOP]),
        ("x = !echo '''\n%stop_session", [session("x = !echo '''"), STOP]),
        ("f('#(')  # '''\n%stop_session", [session("f('#(')  # '''"), STOP]),
        ("%stop_session\n# why\n%%time\nf()", [STOP, session("%%time\nf()")]),
        ("%stop_session\n%%tags x\n{\n%status", [STOP, MagicCall("tags", "x", "{\n%status")]),
        ("%%configure", [MagicCall("configure", "", "")]),
        ("%%local\n\nx = f()", [Code("#\n#\nx = f()", Where.LOCAL)]),
        ("%%local\n%%time\nf()", [Code("%%time\nf()", Where.LOCAL)]),
        ("%status?", [Code("%status?", Where.LOCAL)]),
        ("%reload_ext glue_ray_magics # again", [Code("%reload_ext glue_ray_magics", Where.LOCAL)]),
        ("n = 2\n%timeout {n}", [Code("n = 2", Where.BOTH), MagicCall("timeout", "{n}")]),
        (
            "%load_ext dotenv\n%dotenv -o\n%stop_session",
            [
                Code("%load_ext dotenv", Where.ENVIRONMENT),
                Code("#\n%dotenv -o", Where.ENVIRONMENT),
                STOP,
            ],
        ),
        ("f()\n%stop_sesion", [session("f()"), MagicCall("stop_sesion", "")]),
        ("%%sql\nselect 1", [MagicCall("sql", "", "select 1")]),
    ],
)
def test_parts_come_in_order(text, parts):
    assert read(text) == parts


@pytest.mark.parametrize(
    "text",
    [
        '# Parameters\nepochs = 3\nname = "a"\nrate = -1e-3\nlimit = float("inf")\n',
        "layers = [\n    {'units': 8},\n    (None, True),\n]",
        "a, b = 1, 2; c = d = b'x'",
        "sizes: list[int] = [1]",
        "text = '''\nimport os\n%stop_session\n'''",
        "%env A=1\nn = 2\n%env B two",
        "größe = 2\r\nx = 1\r\n",
    ],
)
def test_literal_assignments_run_in_both_kernels(text):
    assert read(text) == [Code(text, Where.BOTH)]


@pytest.mark.parametrize(
    "text",
    [
        *("x = y", "x = 1 + f()", "x = f'{y}'", "x = [y]", "x = {**y}", "x += 1", "x == 1"),
        *("x.y = 1", "x[0] = 1", "x = 1\nx", "x = 1\nimport os", "x: Tensor = 1", "x = (1"),
        *("x = float(y)", "x = 1\n!ls", "x = 1\nif x:\n    y = 2", "x = 1\n    y = 2"),
    ],
)
def test_anything_more_runs_on_the_session(text):
    assert read(text) == [session(text)]


def test_no_magic_of_ipython_is_taken_for_a_slip():
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    manager = shell.magics_manager
    names = {*manager.magics["line"], *manager.magics["cell"], *manager.lazy_magics}
    names |= {"autoreload", "aimport", "connect_info", "autosave", "lprun", "watermark", "sql"}
    assert {"time", "config", "pushd"} <= names
    assert [name for name in names if read(f"%{name} x") == [MagicCall(name, "x")]] == []


PIECES = [
    *("", "# it's (", "f()", "f('''\n%status\n''')", "f(1\n%timeout)", "f('\\'', \"#\")"),
    *("if a:\n    f()", "f(a, \\\n  b)", "!echo '", "%time f()", "%status", "%timeout 1 # '''"),
]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=6), st.sampled_from(["\n", "\r\n"]))
def test_magics_are_found_and_code_keeps_its_line_numbers(pieces, newline):
    cell = "\n".join(["%status", *pieces, "fail()"])
    parts = read(cell.replace("\n", newline))
    ours = [piece for piece in pieces if piece.startswith(("%status", "%timeout"))]
    assert sum(isinstance(part, MagicCall) for part in parts) == 1 + len(ours)
    last = ast.parse(TransformerManager().transform_cell(parts[-1].source)).body[-1]
    assert last.lineno == cell.count("\n") + 1


def test_an_indented_cell_keeps_its_line_numbers():
    code = read("  %status\n\n  f()\n  g()")[-1].source
    assert [each.lineno for each in ast.parse(TransformerManager().transform_cell(code)).body] == [
        3,
        4,
    ]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"%!#'\"\\()=: \n\r\t\0\ufeffx1", "status", "local", "env"])))
def test_any_text_is_read_into_parts_that_are_not_empty(tokens):
    for part in read("".join(tokens)):
        assert part.name if isinstance(part, MagicCall) else part.source.strip()
