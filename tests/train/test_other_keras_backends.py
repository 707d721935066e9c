import importlib.util

import pytest


@pytest.mark.soak
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_another_back_end_refuses_fit_in_one_line_and_leaves_the_rest_working(open_notebook):
    notebook = open_notebook(env={"KERAS_BACKEND": "torch"})
    notebook.run("import keras, numpy as np\nx = np.ones((8, 2))")
    build = "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])\n"
    build += "model.compile('sgd', 'mse')\n"
    fit = "model.fit(x, x[:, 0], verbose=0)"
    notebook.run(build)
    for cell in (fit, build + fit):
        refusal = notebook.fail(f"%%distributed\n{cell}").evalue
        assert "KERAS_BACKEND is torch" in refusal
        assert "\n" not in refusal
    notebook.run(fit)
    notebook.run(f"%%distributed\nfrom tensorflow import keras\n{build}{fit}")
    assert notebook.evaluate("int(model.optimizer.iterations)") == 1
