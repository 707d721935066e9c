"""A stand-in for AWS Glue's session API, over HTTP, with moto for STS, IAM and S3."""

import contextlib
import functools
import json
import logging
import socket
import threading
import time
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3

from tests.backends.glue.model_check import violations
from tests.backends.glue.standin_session import OPEN, StandInSession

ROLE = "arn:aws:iam::123456789012:role/GlueSession"
REGION = "us-east-1"
RESULTS_BUCKET = "glue-results"
KEYS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
PAGE_SIZE = 3


class Refusal(Exception):
    def __init__(self, code, message="refused by the stand-in", status=400):
        self.code, self.message, self.status = code, message, status


class Dropped(Exception):
    """Close the connection without an answer."""


# A fault takes the place of one request's handling. It is given the function that handles it.


def refuse(code, message="refused by the stand-in", status=400):
    def fault(handle):
        raise Refusal(code, message, status)

    return fault


def drop_request(handle):
    raise Dropped


def accept_then(fault):
    def accepting(handle):
        handle()
        return fault(handle)

    return accepting


drop_reply = accept_then(drop_request)


def drop_and_accept_late(seconds):
    def fault(handle):
        threading.Timer(seconds, handle).start()
        raise Dropped

    return fault


class StandInGlue:
    """Operations are the methods with AWS's names."""

    def __init__(self, folder, store):
        self._folder, self._store = folder, store
        self.sessions = {}
        self.reset()

    def reset(self):
        for session in self.sessions.values():
            session.end("STOPPED")
        self.sessions = {}
        self.calls = []  # (operation, request, headers)
        self.shape = "s3"
        self.expired_keys = set()
        self.provisioning_seconds = 0.0
        self.on_create = lambda session: None
        self._faults = defaultdict(deque)

    def fail(self, operation, *faults):
        """Meet the operation's next requests with these faults, one each."""
        self._faults[operation].extend(faults)

    def heal(self):
        self._faults.clear()

    def requests(self, operation):
        return [request for name, request, _ in self.calls if name == operation]

    def running(self):
        live = ("PROVISIONING", "READY")
        return [name for name, session in self.sessions.items() if session.status in live]

    def only_session(self):
        (session,) = self.sessions.values()
        return session

    def answer(self, operation, request, headers):
        self.calls.append((operation, request, headers))
        if "/glue/aws4_request" not in headers.get("Authorization", ""):
            raise Refusal("MissingAuthenticationTokenException", status=403)
        if any(f"Credential={key}/" in headers["Authorization"] for key in self.expired_keys):
            raise Refusal("ExpiredTokenException", "The security token is expired")
        if broken := violations(operation, request):
            raise Refusal("ValidationException", "; ".join(broken))

        def handle():
            return getattr(self, operation)(request)

        faults = self._faults[operation]
        return faults.popleft()(handle) if faults else handle()

    def CreateSession(self, request):
        if request["Id"] in self.sessions:
            raise Refusal("AlreadyExistsException")
        ready_at = time.time() + self.provisioning_seconds
        session = StandInSession(request, self._folder, ready_at, self._store, self.shape)
        self.sessions[request["Id"]] = session
        described = session.describe() | {"Status": "PROVISIONING"}
        self.on_create(session)
        return {"Session": described}

    def GetSession(self, request):
        return {"Session": self._session(request["Id"]).describe()}

    def ListSessions(self, request):
        page = _page("Sessions", [each.describe() for each in self.sessions.values()], request)
        return page | {"Ids": [session["Id"] for session in page["Sessions"]]}

    def StopSession(self, request):
        session = self._session(request["Id"])
        if session.status not in ("PROVISIONING", "READY"):
            raise Refusal("IllegalSessionStateException")
        session.end("STOPPED")
        return {"Id": request["Id"]}

    def DeleteSession(self, request):
        self._session(request["Id"]).end("STOPPED")
        del self.sessions[request["Id"]]
        return {"Id": request["Id"]}

    def RunStatement(self, request):
        return {"Id": self._ready(request).run(request["Code"])}

    def GetStatement(self, request):
        return {"Statement": dict(self._ready(request).statements[request["Id"]])}

    def ListStatements(self, request):
        return _page("Statements", [*map(dict, self._ready(request).statements)], request)

    def CancelStatement(self, request):
        session = self._ready(request)
        statement = session.statements[request["Id"]]
        if statement["State"] not in OPEN:
            raise Refusal("InvalidInputException", "The statement has ended")
        session.cancel(statement)
        return {}

    def TagResource(self, request):
        self._by_arn(request).tags.update(request["TagsToAdd"])
        return {}

    def GetTags(self, request):
        return {"Tags": self._by_arn(request).tags}

    def _by_arn(self, request):
        prefix = f"arn:aws:glue:{REGION}:123456789012:session/"
        return self._session(request["ResourceArn"].removeprefix(prefix))

    def _session(self, session_id):
        if session_id not in self.sessions:
            raise Refusal("EntityNotFoundException", f"Session {session_id} not found")
        return self.sessions[session_id]

    def _ready(self, request):
        session = self._session(request["SessionId"])
        if session.status == "TIMEOUT":
            raise Refusal("InvalidInputException", "Session is not ready")
        if session.status != "READY":
            raise Refusal("IllegalSessionStateException", f"Session is {session.status}")
        return session


def _page(field, items, request):
    start = int(request.get("NextToken", 0))
    end = start + min(request.get("MaxResults", PAGE_SIZE), PAGE_SIZE)
    return {field: items[start:end], **({"NextToken": str(end)} if end < len(items) else {})}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        operation = self.headers["X-Amz-Target"].removeprefix("AWSGlue.")
        try:
            status, answer = 200, self.server.glue.answer(operation, request, dict(self.headers))
        except Refusal as refusal:
            status, answer = refusal.status, {"__type": refusal.code, "Message": refusal.message}
        except Dropped:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        body = json.dumps(answer).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/x-amz-json-1.1")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(glue, tls=None):
    """The URL of an HTTP server for the stand-in; with an SSL context, HTTPS."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.glue = glue
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class GlueEnvironment(dict):
    """Environment variables that lead to the stand-in, which is `glue`."""

    glue: StandInGlue

    def client(self, service):
        url = self["AWS_ENDPOINT_URL_GLUE" if service == "glue" else "AWS_ENDPOINT_URL"]
        return self._session.client(service, endpoint_url=url)

    @functools.cached_property
    def _session(self):
        return boto3.Session(region_name=REGION, **KEYS)


@contextlib.contextmanager
def running_glue(tmp_path):
    """The environment variables that make a `glue_ray` kernel use a new stand-in."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    folder = tmp_path / "glue-driver"
    folder.mkdir(parents=True, exist_ok=True)
    moto = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    moto.start()
    with contextlib.ExitStack() as stack:
        stack.callback(moto.stop)
        environment = GlueEnvironment(
            {name.upper(): value for name, value in KEYS.items()},
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{moto.get_host_and_port()[1]}",
            AWS_REGION=REGION,
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=str(tmp_path / "aws-config"),
            AWS_SHARED_CREDENTIALS_FILE=str(tmp_path / "aws-credentials"),
            GLUE_RAY_CLUSTER="glue",
            GLUE_RAY_IAM_ROLE=ROLE,
        )
        s3 = environment.client("s3")
        s3.create_bucket(Bucket=RESULTS_BUCKET)

        def store(key, text):
            s3.put_object(Bucket=RESULTS_BUCKET, Key=key, Body=text.encode(errors="replace"))
            return f"s3://{RESULTS_BUCKET}/{key}"

        environment.glue = StandInGlue(folder, store)
        stack.callback(environment.glue.reset)
        environment["AWS_ENDPOINT_URL_GLUE"] = stack.enter_context(serving(environment.glue))
        yield environment
