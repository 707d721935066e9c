"""The rest of Jupyter's protocol, and that a cell gives what it would on stock ipykernel."""

import json
import re
import sys

import pytest

from tests.support.notebook import Notebook
from tests.support.peak_memory import MEMORY

CELLS = [
    "print('out'); import sys; print('err', file=sys.stderr)",
    "from IPython.display import *\ndisplay(HTML('<b>bold</b>'), Markdown('*x*'))",
    "handle = display('first', display_id='fixed'); handle.update('second')",
    "print('gone'); clear_output(wait=True); print('stays')",
    "import asyncio\nawait asyncio.sleep(0.01, 'awaited')",
    "%time total = sum(range(10))\ntotal",
    "%%time\nprint('timed')",
    "%%capture caught\nprint('hidden')",
    "caught.stdout",
    "%%writefile same_on_both.txt\nwritten",
    "name = str('same_on_both.txt')\n!cat {name}\n!rm {name}",
    "%env SAME_ON_BOTH=yes",
    "%env SAME_ON_BOTH",
    "def documented():\n    'Its docstring.'",
    "len?",
    "import pandas\npandas.DataFrame({'a': [1, 2]})",
    "import matplotlib.pyplot as plt\nplt.figure(figsize=(2, 1)); plt.plot([1, 2]);",
    "import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1, 2]))",
    "from tqdm import tqdm\nfor _ in tqdm(range(3), mininterval=9, bar_format='{n}'): pass",
    "raise ValueError('expected')",
    "def broken(:",
    "%no_such_magic",
    "get_ipython().set_next_input('next')",
]


def comparable(result):
    """The outputs, without what differs between any two runs."""
    outputs = []
    for message in result.messages:
        kind, content = message["msg_type"], message["content"]
        if "data" in content:
            outputs.append((kind, content["data"]))
        elif kind != "stream":
            outputs.append((kind, {key: content[key] for key in content if key != "traceback"}))
    timeless = re.sub(r"(CPU times|Wall time).*", r"\1", result.stdout)
    shown = re.sub(r"\(\d+\.py", "(", repr(outputs))
    return shown, timeless, result.stderr, result.reply["status"], result.reply["payload"]


@pytest.mark.not_on("local")
def test_cells_give_the_same_outputs_as_on_stock_ipykernel(session, tmp_path):
    with Notebook(tmp_path, kernel_name="python3") as stock:
        for cell in CELLS:
            assert comparable(session.execute(cell)) == comparable(stock.execute(cell)), cell


def complete(notebook, code):
    return notebook.client.complete(code, reply=True, timeout=60)["content"]["matches"]


@pytest.mark.not_on("local")
def test_completion_knows_the_session_and_our_magics(session):
    session.run("only_on_the_session = dict(a=1)")
    assert "only_on_the_session" in complete(session, "only_on_the_s")
    assert "%number_of_workers" in complete(session, "%number_of_w")
    assert "%%distributed" in complete(session, "%%distri")
    assert "only_on_the_session" not in complete(session, "%%local\nonly_on_the_s")


def test_inspection_knows_the_session_and_our_magics(session):
    session.run("def explained():\n    'Said on the session.'")
    for code, expected in (("explained", "Said on the session."), ("%min_workers", "Default")):
        reply = session.client.inspect(code, reply=True, timeout=60)["content"]
        assert expected in reply["data"]["text/plain"]


@pytest.mark.parametrize(("call", "hidden"), [("input", False), ("getpass.getpass", True)])
def test_input_is_asked_of_the_front_end(session, call, hidden):
    cell = session.start(f"import getpass\n{call}('Name? ')[::-1]", allow_stdin=True)
    asked = session.client.get_stdin_msg(timeout=60)["content"]
    assert asked == {"prompt": "Name? ", "password": hidden}
    session.client.input("abc")
    assert session.finish(cell).value == "'cba'"


def test_input_can_be_interrupted_and_fails_where_nobody_can_answer(session):
    cell = session.start("input()", allow_stdin=True)
    session.client.get_stdin_msg(timeout=60)
    session.interrupt()
    assert session.finish(cell).ename == "KeyboardInterrupt"
    assert session.fail("input()").ename == "StdinNotImplementedError"


def test_user_expressions_and_silent_requests_see_the_session(session):
    session.run("seen = sum([5])")
    for code, silent in (("seen += 0", False), ("", True)):
        result = session.run(code, silent=silent, user_expressions={"double": "seen * 2"})
        assert result.reply["user_expressions"]["double"]["data"] == {"text/plain": "10"}


def test_widgets_work_in_both_directions_with_buffers(session):
    made = session.run(
        "import ipywidgets\nimage = ipywidgets.Image(value=b'first')\n"
        "image.observe(lambda change: print('got', bytes(change.new)), 'value')"
    )
    opened = [each for each in made.messages if each["msg_type"] == "comm_open"][-1]
    comm_id = opened["content"]["comm_id"]
    assert bytes(opened["buffers"][0]) == b"first"
    assert comm_id in session.client.comm_info(reply=True, timeout=60)["content"]["comms"]

    data = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
    message = session.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
    message["buffers"] = [b"\x00second"]
    update = session.track(message["header"]["msg_id"])
    session.client.shell_channel.send(message)
    session.wait_for(lambda: update.idle)
    assert update.stdout == "got b'\\x00second'\n"
    assert session.evaluate("bytes(image.value)") == b"\x00second"


def test_a_thread_can_print_after_its_cell_has_ended(session):
    cell = session.run("import threading\nthreading.Timer(1, print, ['late']).start()")
    session.wait_for(lambda: cell.stdout == "late\n")


@pytest.mark.not_on("local")
def test_plot_magics_show_the_figure_once(session):
    drawn = session.run("import matplotlib.pyplot as plt\nplt.plot([3, 1])\n%matplot plt")
    assert ["image/png" in each for each in drawn.displays] == [True]
    drawn = session.run("import plotly.graph_objects as go\nfig = go.Figure()\n%plotly fig")
    assert sum("application/vnd.plotly.v1+json" in each for each in drawn.displays) == 1
    assert "plotly figure" in session.fail("%plotly 3").evalue


def send_to_widget(session, made):
    comm_id = made.of_type("comm_open")[-1]["comm_id"]
    data = {"method": "custom", "content": {"event": "click"}}
    message = session.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
    session.client.shell_channel.send(message)
    return session.track(message["header"]["msg_id"])


def test_a_widgets_callback_can_be_interrupted(session):
    made = session.run(
        "import ipywidgets, time\nbutton = ipywidgets.Button()\n"
        "button.on_click(lambda _: (print('clicked', flush=True), time.sleep(500)))"
    )
    click = send_to_widget(session, made)
    session.wait_for(lambda: click.stdout)
    session.interrupt()
    session.wait_for(lambda: click.idle, 60)
    assert session.run("1 + 1").value == "2"


def awaited_click(notebook):
    made = notebook.run("import asyncio, ipywidgets\nbutton = ipywidgets.Button()")
    cell = notebook.start(
        "clicks, clicked = [], asyncio.Event()\n"
        "button.on_click(lambda _: (clicks.append(1), print('clicked'), clicked.set()))\n"
        "print('waiting', flush=True)\nawait asyncio.wait_for(clicked.wait(), 60)\nprint('done')"
    )
    notebook.wait_for(lambda: cell.stdout)
    click = send_to_widget(notebook, made)
    notebook.finish(cell)
    return cell.text, notebook.evaluate("clicks"), click.text


@pytest.mark.not_on("local")
def test_a_cell_that_awaits_a_widget_gets_its_message_as_on_stock_ipykernel(session, tmp_path):
    pytest.importorskip("ipykernel", minversion="7.4", reason="an older one holds it back")
    with Notebook(tmp_path, kernel_name="python3") as stock:
        assert awaited_click(session) == awaited_click(stock)
        assert session.evaluate("clicks") == [1]


def test_tqdm_auto_gives_its_widget(session):
    shown = session.run("from tqdm.auto import tqdm\nfor _ in tqdm(range(3)): pass")
    assert "application/vnd.jupyter.widget-view+json" in shown.displays[0]
    assert not shown.stderr


@pytest.mark.not_on("local")
def test_a_huge_error_is_shown_once_by_its_two_ends(session):
    result = session.fail("raise ValueError('first' + 'x' * 200_000_000 + 'last')")
    assert (result.ename, len(result.of_type("error"))) == ("ValueError", 1)
    assert re.fullmatch(r"firstx+\n.* at most 100,000\.\]\nx+last", result.evalue)
    assert len(result.evalue) <= 100_000
    assert len(result.traceback) < 110_000
    # The message and the traceback, in the error and in the reply.
    assert len(json.dumps([result.of_type("error"), result.reply])) < 4 * 110_000


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.not_on("local", "jobs")
def test_a_huge_error_is_not_copied_over_and_over(session):
    size = 200_000_000
    session.run(f"text = 'x' * {size}{MEMORY}")
    session.run(f"%%local{MEMORY}")
    session.fail("raise ValueError(text)")
    growth = f"(memory('VmHWM') - at_rest) / {size}"
    assert session.evaluate(growth) < 2.5
    assert float(session.run(f"%%local\n{growth}").value) < 0.5
    session.run("del text")
