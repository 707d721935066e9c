"""Says how to reach a session's TensorBoard where the browser cannot.

`%tensorboard` shows a frame of its port on the machine that Jupyter's page came from. But it
listens on the loopback address of the session's head, so that frame may stay blank.
"""

from __future__ import annotations

import html
import json
import os
import re
import shlex
from dataclasses import replace
from urllib.parse import urlsplit

from glue_ray_magics.common.local_sessions import PLACE
from glue_ray_magics.link.messages import Message, pack
from glue_ray_magics.link.spec import SessionInfo

_FRAME_BYTES = 4096
_FRAME_NAME = "tensorboard-frame-"
# With TENSORBOARD_PROXY_URL the port is 0, and the user has given the way.
_FRAME = re.compile(rf'<iframe id="({_FRAME_NAME}\w+)".*const port = ([1-9]\d*);', re.DOTALL)
_SHOW_ONE = """
<script>
  (function() {
    const [frame, advice] = %s.map(id => document.getElementById(id));
    fetch(frame.src, {mode: "no-cors"}).then(
      () => { advice.style.display = %s; }, () => { frame.style.display = "none"; });
  })();
</script>
"""


def with_advice(message: Message, info: SessionInfo) -> Message:
    """Any other message than TensorBoard's frame is returned as it is."""
    packed = message.packed_content
    if not message.type.endswith("display_data") or len(packed) > _FRAME_BYTES:
        return message
    if _FRAME_NAME.encode() not in bytes(packed):
        return message
    content = message.content()
    page = str(content.get("data", {}).get("text/html", ""))
    if not (frame := _FRAME.search(page)):
        return message
    frame_id, port, is_local = frame[1], int(frame[2]), info.place == PLACE
    advice = _on_this_machine(port) if is_local else _on_a_cluster(port, info)
    advice_id = f"{frame_id}-advice"
    # For a cluster it stays: what answers on Jupyter's machine may be another TensorBoard.
    script = _SHOW_ONE % (json.dumps([frame_id, advice_id]), '"none"' if is_local else '""')
    content["data"] = {
        "text/plain": advice,
        "text/html": f'<pre id="{advice_id}">{html.escape(advice)}</pre>{page}{script}',
    }
    return replace(message, packed_content=pack(content))


def _on_this_machine(port: int) -> str:
    prefix = os.environ.get("JUPYTERHUB_SERVICE_PREFIX", "<Jupyter's address>/")
    return (
        f"TensorBoard is at http://localhost:{port} on the machine where Jupyter runs.\n"
        f"From another machine, forward port {port} from it, or with jupyter-server-proxy open\n"
        f"{prefix}proxy/{port}/"
    )


def _on_a_cluster(port: int, info: SessionInfo) -> str:
    if info.head_namespace:
        pod = shlex.join(["-n", info.head_namespace, f"pod/{info.head_host}"])
        command = f"kubectl port-forward {pod} {port}"
    else:
        host = urlsplit(info.dashboard_url or "").hostname
        if host in (None, "localhost", "127.0.0.1", "::1"):  # itself a forwarded port
            host = info.head_host
        command = f"ssh -N -L {port}:localhost:{port} {shlex.quote(host or 'HEAD')}"
    return (
        f"TensorBoard runs on the head of {info.place}.\n"
        f"To reach it, run this where your browser is, and open http://localhost:{port}\n\n"
        f"    {command}\n\n"
        "Or %download its logs, and run %tensorboard in a %%local cell."
    )
