"""A `%%distributed` cell displays, asks and fails as an ordinary one does."""

import json
import re
import time

import pytest

from tests.support.notebook import Notebook

pytestmark = [pytest.mark.not_on("memory"), pytest.mark.soak_on("jobs")]

VIEW = "application/vnd.jupyter.widget-view+json"
SETUP = "from IPython.display import HTML, Image, Markdown, clear_output, display\n"
CASES = {
    "kinds": "display(HTML('<b>bold</b>'), Markdown('*x*'), {'a': 1}, metadata={'isolated': True})",
    "raw": "display({'text/plain': 'a', 'application/x-own+json': {'n': [1]}}, raw=True)",
    "bytes": "display(Image(data=b'picture', format='png', width=3))",
    "order": "print('a'); display(1); print('b')",
    "clearing": "print('gone'); clear_output(); print('too'); clear_output(wait=True); print('c')",
    "updating": "display('first', display_id=True).update(HTML('second'))",
    "table": "import pandas\ndisplay(pandas.DataFrame({'a': [1]}))\npandas.DataFrame({'b': [2]})",
    "figures": "import matplotlib.pyplot as plt\nplt.figure(figsize=(2, 1)); plt.plot([1, 2])\n"
    "plt.show(); print('between'); plt.figure(figsize=(1, 1)); plt.plot([2, 1]);",
    "detection": "print(type(get_ipython()).__name__, hasattr(get_ipython(), 'kernel'))",
    "tqdm.notebook": "import tqdm.notebook\n"
    "for _ in tqdm.notebook.trange(3, mininterval=0, miniters=1, bar_format='{bar}{n}'): pass",
    "tqdm.auto": "from tqdm.auto import trange\n"
    "for _ in trange(2, mininterval=99, bar_format='{bar}{n}', leave=False): pass",
    "a widget as the value": "import ipywidgets\nipywidgets.Image(value=b'\\0bytes')",
    "an Output widget": "import ipywidgets\ndef fill(box):\n    display(box)\n    with box:\n"
    "        print('inside')\n        1 / 0\n    print('outside')\nfill(ipywidgets.Output())",
    "input": "print('menu'); print(input('Which? ')[::-1])",
    "getpass": "import getpass\nprint(len(getpass.getpass()))",
}


def messages_of(notebook, code):
    """All that the front end gets, with random ids numbered and text joined up."""
    result = notebook.start(code, allow_stdin=True)
    seen = []
    if "input(" in code or "getpass(" in code:
        seen.append(["input_request", notebook.client.get_stdin_msg(timeout=60)["content"]])
        notebook.client.input("abc")
    assert notebook.finish(result).ok, result.text
    for message in result.messages:
        kind, content = message["msg_type"], message["content"]
        if kind == "stream" and seen and seen[-1][:2] == [kind, content["name"]]:
            seen[-1][2] += content["text"]
        elif kind == "stream":
            seen.append([kind, content["name"], content["text"]])
        else:
            kept = {key: content[key] for key in content.keys() - {"execution_count", "traceback"}}
            seen.append(
                [kind, kept, message["metadata"], [each.hex() for each in message["buffers"]]]
            )
    text, ids = json.dumps(seen, sort_keys=True).replace(result.request_id, "request"), {}
    return json.loads(
        re.sub(r"[0-9a-f]{32}", lambda id: str(ids.setdefault(id[0], len(ids))), text)
    )


@pytest.fixture
def group(session):
    session.run("%%distributed\npass")
    return session


def test_displays_give_the_same_messages_in_a_stock_an_ordinary_and_a_distributed_cell(
    group, tmp_path
):
    with Notebook(tmp_path, kernel_name="python3") as stock:
        for name, case in CASES.items():
            expected = messages_of(stock, SETUP + case)
            assert expected, name
            assert messages_of(group, SETUP + case) == expected, name
            assert messages_of(group, f"%%distributed\n{SETUP}{case}") == expected, name


@pytest.mark.full
def test_the_user_is_asked_once_and_is_no_stall(group):
    group.run("%env GLUE_RAY_STALL_TIMEOUT=2")
    cell = group.start(
        "%%distributed\nown = input('first') if rank == 0 else None\nshard.gather(own)\n"
        "shard.gather(input('second'))",
        allow_stdin=True,
    )
    for prompt, pause in (("first", 6), ("second", 0)):
        assert group.client.get_stdin_msg(timeout=60)["content"]["prompt"] == prompt
        time.sleep(pause)
        group.client.input(prompt)
    group.finish(cell)
    group.run("import os; del os.environ['GLUE_RAY_STALL_TIMEOUT']")
    assert cell.text == "['second', 'second']"
    assert "does not support input" in group.fail("%%distributed\ninput()").evalue


def test_a_stop_shows_only_the_users_line(group):
    cell = group.start("%%distributed\nname = 1\ninput()", allow_stdin=True)
    group.client.get_stdin_msg(timeout=60)
    group.interrupt()
    assert group.finish(cell).ename == "KeyboardInterrupt"
    assert re.findall(r"line \d+|\.py", cell.traceback) == ["line 3"]


@pytest.mark.parametrize(
    "above", ["", "# one\n\n# two\n", "\n\n", "# one\r\n%%time\n", "before = 1\n"]
)
def test_errors_have_the_editors_line_and_none_of_our_frames(group, above):
    line = above.count("\n") + 3
    for code in ("b = = 2", "1 / 0"):
        shown = group.fail(f"{above}%%distributed\n  \n{code}\n\n").traceback
        assert re.findall(r"(?:line |>:)(\d+)", shown) == [str(line)], shown
        assert code in shown
        assert ".py" not in shown


@pytest.mark.full
@pytest.mark.parametrize("keras", ["from tensorflow import keras", "import keras"])
def test_a_shape_error_is_the_users_line_and_the_cause_and_tb_has_the_rest(group, keras):
    shown = group.fail(
        f"%%distributed\n{keras}\nimport numpy as np\n"
        "wrong = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])\n"
        "wrong.compile('sgd', 'mse')\nwrong.fit(np.ones((8, 3)), np.ones(8), verbose=0)"
    ).traceback
    assert shown.count("is incompatible with the layer") == 1
    assert re.findall(r"line \d+", shown) == ["line 6"]
    assert len(shown.splitlines()) < 25
    assert "%tb" in shown
    assert re.search(r"keras.*\.py\", line", group.run("%tb").stdout)


def test_a_huge_error_on_the_workers_is_shown_by_its_two_ends(group):
    result = group.fail("%%distributed\nraise ValueError('x' * 20_000_000 + 'last')")
    assert result.evalue.endswith("xlast")
    assert "at most 100,000" in result.traceback
    assert max(len(result.evalue), len(result.traceback)) < 110_000


def test_only_magics_about_display_run_on_the_workers(group):
    for code in ("%time 1", "!echo", "lines = !echo"):
        assert "do not run on the workers" in group.fail(f"%%distributed\n{code}").evalue
    plot = "%%distributed\n%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1]);"
    group.run("%config InlineBackend.figure_formats = ['svg']")
    drawn = group.execute(plot)
    group.run("%config InlineBackend.figure_formats = ['png']")
    assert [sorted(each) for each in drawn.displays] == [["image/svg+xml", "text/plain"]]
    assert "image/png" in group.run(plot).displays[0]


@pytest.mark.full
def test_a_panel_that_a_callback_clears_away_comes_back(group):
    result = group.run(
        f"%%distributed\n{SETUP}import numpy as np\nfrom tensorflow import keras\n"
        "def plot(epoch, logs):\n    clear_output(wait=True)\n    print('curve')\n"
        "small = keras.Sequential([keras.layers.Dense(1)]); small.compile('sgd', 'mse')\n"
        "plots = keras.callbacks.LambdaCallback(on_epoch_end=plot)\n"
        "small.fit(np.ones((8, 3)), np.ones(8), epochs=2, callbacks=[plots]);"
    )
    kinds = [each["msg_type"] for each in result.messages]
    assert kinds.count("clear_output") == 2
    assert "display_data" in kinds[-kinds[::-1].index("clear_output") :]
    assert " - done" in result.displays[-1]["text/plain"]


def send(notebook, comm_id, data):
    message = notebook.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
    notebook.client.shell_channel.send(message)
    result = notebook.track(message["header"]["msg_id"])
    notebook.wait_for(lambda: result.idle, result=result)
    return result


def test_what_the_user_does_to_a_widget_reaches_every_rank_and_the_session(group):
    made = group.run(
        "%%distributed\nimport ipywidgets\nif rank == 0:\n    ipywidgets.Label('one more')\n"
        "slider, moves = ipywidgets.IntSlider(), []\n"
        "def note(change):\n    moves.append(change.new * factor)\n    print('moved')\n"
        "slider.observe(note, 'value')\nslider"
    )
    assert "`slider` stays on the workers" in made.stderr
    slider = made.of_type("execute_result")[0]["data"][VIEW]["model_id"]
    group.run("factor = int('10')")
    moved = send(group, slider, {"method": "update", "state": {"value": 7}, "buffer_paths": []})
    assert moved.text == "moved\n"
    assert group.evaluate("moves") == [70]
    assert group.run("%%distributed\nshard.gather(slider.value)").value == "[7, 7]"

    group.run("%%distributed --stop")
    [answer] = send(group, slider, {"method": "request_state"}).of_type("comm_msg")
    assert answer["data"]["state"]["value"] == 7
    late = send(group, slider, {"method": "update", "state": {"value": 8}, "buffer_paths": []})
    assert "Run its cell again" in late.stderr
