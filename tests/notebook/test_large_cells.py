import pytest

pytestmark = pytest.mark.in_memory

ROWS = ["row" * 100] * 200


def test_a_large_cell_of_literals_reaches_both_kernels_in_its_turn(open_notebook):
    notebook = open_notebook()
    notebook.run("import os")
    notebook.run(f"rows = {ROWS}\nminutes = 1\nlabel = 'large'")
    notebook.run(f"more = {ROWS}\nminutes = 7")
    notebook.run(f"remote = {ROWS}\nminutes = os.getpid()")
    notebook.fail(f"two, names = {ROWS}")
    setting = notebook.run("%idle_timeout {minutes}")
    assert (setting.stdout, setting.traceback) == ("idle_timeout: 7\n", "")
    notebook.run(f"rows = {ROWS[1:]}\nlabel = 'large again'")
    notebook.run("label = 'small'")
    both = "len(rows), len(more), label, 'remote' in dir()"
    assert notebook.run(both).value == "(199, 200, 'small', True)"
    assert notebook.run(f"%%local\n{both}").value == "(199, 200, 'small', False)"
