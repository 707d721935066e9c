import pytest
from hypothesis import given
from hypothesis import strategies as st

from glue_ray_magics.cluster.kernel.distributed_magic import Options, parse_options
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.train.core.names import analyse

pytestmark = pytest.mark.no_ray


@pytest.mark.parametrize(
    ("source", "reads"),
    [
        ("model = make()\nmodel.fit(x)", "make x"),
        ("x = x + 1", "x"),
        ("total += 1", "total"),
        ("a[i] = b", "a i b"),
        ("del gone", "gone"),
        ("import a.b\nfrom c import d as e\na.f(e)", ""),
        ("from a import *\nb", "b"),
        ("if a:\n    b = 1\nb", "a b"),
        ("if a:\n    b = 1\nelse:\n    b = 2\nb", "a"),
        ("for i in a:\n    b = i\ni, b", "a i b"),
        ("for i in a:\n    try:\n        f(i)\n    except E:\n        break", "a f E"),
        ("with a() as b:\n    c = b\nc", "a"),
        ("[i for i in a if i > b]", "a b"),
        ("def f(a, b=c):\n    d = a\n    return d + e", "c e"),
        ("class A(B):\n    def f(self):\n        return g", "B g"),
        ("f'{a}'", "a"),
        ("rank, shard(a)", "rank shard a"),
    ],
)
def test_the_names_that_a_cell_reads(source, reads):
    assert analyse(source).usage.reads == set(reads.split())


name = st.sampled_from("abcd")
simple = st.builds(
    str.format,
    st.sampled_from(["{} = {}", "{} += {}", "{} = [{} for a in [0]][0]", "{} = (lambda: {})()"]),
    name,
    name,
)


def compound(blocks):
    def build(header, variable, body):
        lines = "\n".join(body).splitlines()
        return "\n".join([header.format(variable), *(f"    {line}" for line in lines)])

    headers = ["if {}:", "if not {}:", "for {} in []:", "for {} in [1]:"]
    return st.builds(
        build, st.sampled_from(headers), name, st.lists(blocks, min_size=1, max_size=3)
    )


@given(st.lists(st.recursive(simple, compound, max_leaves=6), max_size=5))
def test_a_cell_runs_with_only_the_names_that_it_is_said_to_read(statements):
    source = "\n".join(statements)
    names = analyse(source)
    namespace = dict.fromkeys(names.usage.reads, 1)
    exec(source, namespace)
    assert namespace.keys() - {"__builtins__"} <= names.usage.reads | names.assigns


def test_options():
    assert parse_options("") == Options()
    line = "--workers 3 --cpus=2 --gpus 0 --no-scope --restart  # --why"
    assert parse_options(line) == Options(3, 2, 0, no_scope=True, restart=True)
    assert parse_options("--no-check") == Options(no_check=True)


@pytest.mark.parametrize("line", ["--workers", "--workers 0", "--cpus 1.5", "--gpus -1", "4", "-w"])
def test_bad_options_are_refused(line):
    with pytest.raises(SettingError, match=line.split()[0]):
        parse_options(line)


@given(st.lists(st.sampled_from(["--workers", "--gpus", "--restart", "=", "2", "²"]) | st.text()))
def test_any_line_is_read_or_refused(words):
    try:
        options = parse_options(" ".join(words))
    except SettingError:
        return
    assert options.workers is None or options.workers >= 1
