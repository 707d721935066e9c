"""A company's proxy variables do not come between the workers."""

import socket

import pytest

pytestmark = pytest.mark.full


def test_the_ranks_reach_each_other_past_a_proxy_that_never_answers(open_notebook):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        notebook = open_notebook(env={**dict.fromkeys(names, url), "no_proxy": None})
        assert notebook.run("%%distributed --workers 2\nshard.sum(rank + 1)").value == "3"
        summed = notebook.run(
            "%%distributed --workers 2\nimport os, tensorflow as tf\n"
            "ones = strategy.experimental_distribute_values_from_function(lambda _: tf.ones([]))\n"
            "int(strategy.reduce('SUM', ones, axis=None)), os.environ['https_proxy']",
            timeout=120,
        )
        assert summed.value == repr((2, url))
