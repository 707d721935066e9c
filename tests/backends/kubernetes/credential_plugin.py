"""Like `aws eks get-token`, with tokens that last seconds: `credential_plugin.py FOLDER`.

It signs them with the API server's own key, since the server issues none for under ten minutes.
"""

import base64
import json
import sys
import time
from pathlib import Path

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

API_VERSION = "client.authentication.k8s.io/v1beta1"
_SECONDS = 4
_SERVERS_LEEWAY, _CLIENTS_HEAD_START = 60, 300


def _encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def main(folder):
    if (folder / "logged-out").exists():
        sys.exit("The SSO session associated with this profile has expired")
    given, now = json.loads((folder / "account.json").read_text()), int(time.time())
    # Twice what it announces, so that a slow machine's token does not expire on its way.
    claims = {**given["claims"], "iat": now - 90, "exp": now + 2 * _SECONDS - _SERVERS_LEEWAY}
    signed = b".".join(_encoded(json.dumps(part).encode()) for part in ({"alg": "RS256"}, claims))
    key = serialization.load_pem_private_key(Path(given["key"]).read_bytes(), None)
    token = (
        signed + b"." + _encoded(key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))
    ).decode()
    with (folder / "issued").open("a") as issued:
        print(token, file=issued)
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now + _SECONDS + _CLIENTS_HEAD_START))
    status = {"token": token, "expirationTimestamp": expiry}
    print(json.dumps({"apiVersion": API_VERSION, "kind": "ExecCredential", "status": status}))


def write_kubeconfig(plane, namespace, folder):
    """Logs in as the namespace's user through this plugin."""
    from tests.backends.kubernetes.control_plane import ISSUER

    uid = namespace.objects.get("serviceaccounts", "notebook")["metadata"]["uid"]
    account = {"namespace": namespace.name, "serviceaccount": {"name": "notebook", "uid": uid}}
    subject = f"system:serviceaccount:{namespace.name}:notebook"
    claims = {"iss": ISSUER, "aud": [ISSUER], "sub": subject, "kubernetes.io": account}
    given = {"claims": claims, "key": str(plane.signing_key)}
    (folder / "account.json").write_text(json.dumps(given))
    plugin = {"apiVersion": API_VERSION, "command": sys.executable}
    plugin["args"] = ["-I", __file__, str(folder)]
    return plane.write_kubeconfig(folder / "kubeconfig", {"exec": plugin}, namespace.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
