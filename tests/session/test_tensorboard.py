"""The advice that goes with TensorBoard's own frame, for each kind of place."""

from types import SimpleNamespace

import pytest

from glue_ray_magics.cluster.agent import head_address
from glue_ray_magics.link.messages import Message
from glue_ray_magics.link.spec import SessionInfo
from glue_ray_magics.session.tensorboard import with_advice

pytestmark = pytest.mark.no_ray

URL = "https://ray.example:8265"


def frame():
    from tensorboard import notebook

    shown = []
    notebook._display_ipython(6007, 800, SimpleNamespace(update=shown.append))
    content = {"data": {"text/html": shown[0].data}, "transient": {"display_id": "a"}}
    return Message.create("iopub", "update_display_data", content, {})


@pytest.mark.parametrize(
    ("about", "advice"),
    [
        ({"place": "this machine"}, "proxy/6007/"),
        ({"dashboard_url": URL, "head_host": "ip-1"}, "ssh -N -L 6007:localhost:6007 ray.example"),
        ({"dashboard_url": "http://127.0.0.1:8265", "head_host": "ip-1"}, "localhost:6007 ip-1"),
        ({"head_host": "head-x", "head_namespace": "ml"}, "port-forward -n ml pod/head-x 6007"),
        ({"head_host": "<b>; ls"}, "localhost:6007 '<b>; ls'"),
        ({}, "localhost:6007 HEAD"),
    ],
)
def test_the_cell_says_how_to_reach_it(about, advice):
    content = with_advice(frame(), SessionInfo("a", **{"place": URL, **about})).content()
    assert advice in content["data"]["text/plain"]
    assert "<iframe" in content["data"]["text/html"]
    assert "<b>" not in content["data"]["text/html"]
    assert content["transient"] == {"display_id": "a"}


def test_a_frame_through_the_users_own_proxy_is_left_alone(monkeypatch):
    monkeypatch.setenv("TENSORBOARD_PROXY_URL", "/proxy/%PORT%/")
    message = frame()
    assert with_advice(message, SessionInfo("a", URL)) is message


def test_only_a_pod_has_a_namespace(monkeypatch, tmp_path):
    monkeypatch.setattr(head_address, "_NAMESPACE_FILE", tmp_path / "namespace")
    (tmp_path / "namespace").write_text("ml\n")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert head_address.pod_namespace() == ""
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert head_address.pod_namespace() == "ml"
