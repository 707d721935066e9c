"""Checks that files and packages reach every node, for any kind of session."""

from tests.cluster.environment.index import build_wheel

ON_EVERY_NODE = """
def on_every_node(function):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
    task = ray.remote(num_cpus=0)(function)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    return ray.get([task.options(scheduling_strategy=On(node, False)).remote() for node in nodes])
"""


def check_working_dir(notebook, folder):
    project = folder / "my project"
    project.mkdir()
    (project / "recipe.py").write_text("def amount(): return 1")
    (project / "rows.csv").write_text("a,b")
    (folder / "garnish.py").write_text("KIND = 'mint'")
    look = """
def look():
    import garnish, recipe
    with open("rows.csv") as rows:
        return recipe.amount(), garnish.KIND, rows.read()
"""
    before = notebook.evaluate("os.getcwd()", "import os")
    notebook.run(f'%working_dir "{project}"\n%extra_py_files {folder}/garnish.py')
    try:
        notebook.run(f"{ON_EVERY_NODE}{look}from recipe import amount")
        assert notebook.evaluate("[look(), *on_every_node(look)]") == [(1, "mint", "a,b")] * 3

        (project / "recipe.py").write_text("def amount(): return 2")
        (folder / "garnish.py").write_text("KIND = 'lime'")
        changed = notebook.run("amount()")
        assert changed.value == "2"
        assert "Reloaded recipe." in changed.text
        assert notebook.evaluate("[look(), *on_every_node(look)]") == [(2, "lime", "a,b")] * 3
    finally:
        notebook.run('%working_dir ""\n%extra_py_files ""')
    assert notebook.evaluate("os.getcwd()") == before
    assert "ModuleNotFoundError" in notebook.fail("on_every_node(look)").text


def check_pip(notebook, folder):
    look = """
def look():
    try:
        import seasoning
    except ImportError:
        return None
    return seasoning.VERSION
"""
    assert notebook.evaluate("on_every_node(look)", ON_EVERY_NODE + look) == [None, None]
    # The nodes may share no disk with the notebook.
    notebook.run(f"%working_dir {folder}")
    try:
        for version in ("1.0", "2.0"):
            build_wheel(folder / "wheels", "seasoning", version)
            notebook.run(f"%pip install --no-index -f wheels seasoning=={version}")
            assert notebook.evaluate("on_every_node(look)") == [version, version]
    finally:
        notebook.run('%working_dir ""')
    assert notebook.evaluate("look()") == "2.0"
    assert notebook.fail("%pip install --no-index no-such-package").ename == "PackageError"
