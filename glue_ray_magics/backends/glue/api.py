"""The calls that we make to Glue, STS, IAM and S3."""

from __future__ import annotations

import itertools
import json
import random
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

from botocore import xform_name
from botocore.awsrequest import AWSResponse
from botocore.config import Config

from glue_ray_magics import __version__
from glue_ray_magics.backends.aws import aws_session
from glue_ray_magics.backends.glue.faults import AWS_ERRORS, AwsError, Outcome, fault_from
from glue_ray_magics.backends.glue.model import (
    GlueSession,
    Operation,
    Statement,
)
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.link.frames import Json
from glue_ray_magics.settings.settings import Settings

T = TypeVar("T")

ATTEMPTS = 5

# boto3's own retries are off: they would send RunStatement twice.
_CONFIG = Config(
    retries={"total_max_attempts": 1},
    connect_timeout=5,
    read_timeout=20,
    tcp_keepalive=True,
    user_agent_extra=f"glue-ray-magics/{__version__}",
)


class GlueApi:
    """The Glue back end's one way to AWS. Raises AwsError. Any thread may call it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._session = aws_session(settings)
        self._endpoint = settings["endpoint"]
        self._clients: dict[str, Any] = {}
        self._making_client = threading.Lock()
        self.region = self._session.region_name
        if not self.region:
            raise SettingError(
                "%cluster glue needs an AWS region. Give one, such as %region us-east-1, "
                "or set AWS_REGION."
            )

    def call(self, operation: Operation, **request: object) -> Json:
        """A Glue operation that is safe to repeat."""
        return with_retries(lambda: self.call_once(operation, **request))

    def call_once(self, operation: Operation, **request: object) -> Json:
        """Glue's answer as it was sent: boto3's model lacks the fields that hold Ray's results."""
        body = self._invoke("glue", str(operation), request)["RawBody"]
        try:
            answer = json.loads(body or b"{}")
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise AwsError(
                f"The answer to glue:{operation} is not Glue's. Check %endpoint and any proxy.",
                Outcome.UNKNOWN,
            )
        return answer

    def _every(self, operation: Operation, field: str, **request: object) -> Iterator[Any]:
        """The items on all pages of a list."""
        while True:
            page = self.call(operation, **request)
            yield from page.get(field) or ()
            if not page.get("NextToken"):
                return
            request["NextToken"] = page["NextToken"]

    def describe(self, session_id: str) -> GlueSession:
        session: GlueSession = self.call(Operation.GET_SESSION, Id=session_id)["Session"]
        return session

    def sessions(self) -> Iterator[GlueSession]:
        return self._every(Operation.LIST_SESSIONS, "Sessions")

    def statements(self, session_id: str) -> Iterator[Statement]:
        return self._every(Operation.LIST_STATEMENTS, "Statements", SessionId=session_id)

    def statement(self, session_id: str, statement_id: int) -> Statement:
        """Tried once: whoever polls decides how long to bear with faults."""
        answer = self.call_once(Operation.GET_STATEMENT, SessionId=session_id, Id=statement_id)
        statement: Statement = answer["Statement"]
        return statement

    @cached_property
    def identity(self) -> Json:
        return with_retries(lambda: self._invoke("sts", "GetCallerIdentity", {}))

    def role_arn(self, name: str) -> str:
        answer = with_retries(lambda: self._invoke("iam", "GetRole", {"RoleName": name}))
        return str(answer["Role"]["Arn"])

    def session_arn(self, session_id: str) -> str:
        partition = self.identity["Arn"].split(":")[1]
        return f"arn:{partition}:glue:{self.region}:{self.identity['Account']}:session/{session_id}"

    def read_object(self, uri: str, limit: int) -> bytes:
        """The first `limit` bytes of an S3 object."""
        bucket, _, key = uri.removeprefix("s3://").partition("/")

        def read() -> bytes:
            body = self._invoke("s3", "GetObject", {"Bucket": bucket, "Key": key})["Body"]
            try:
                data = bytearray()
                while len(data) < limit and (chunk := body.read(limit - len(data))):
                    data += chunk
                return bytes(data)
            except AWS_ERRORS as error:
                raise fault_from(error, "s3:GetObject") from error
            finally:
                body.close()

        return with_retries(read)

    def client(self, service: str) -> Any:
        with self._making_client:  # a boto3 session is not thread-safe, though its clients are
            if service not in self._clients:
                endpoint = self._endpoint if service == "glue" else None
                make: Callable[..., Any] = self._session.client
                client = make(service, self.region, endpoint_url=endpoint, config=_CONFIG)
                client.meta.events.register("after-call.glue", _keep_raw_body)
                self._clients[service] = client
            return self._clients[service]

    def _invoke(self, service: str, operation: str, request: Json) -> Json:
        try:
            return self._send(service, operation, request)
        except AwsError as fault:
            if not fault.blames_credentials:
                raise
        # boto3 reads plain keys only once. Reading them no sooner than this keeps a session in
        # reach when the profile is given to another account. AWS has not acted on the request.
        with self._making_client:
            self._session, self._clients = aws_session(self._settings), {}
        return self._send(service, operation, request)

    def _send(self, service: str, operation: str, request: Json) -> Json:
        try:
            answer: Json = getattr(self.client(service), xform_name(operation))(**request)
        except AWS_ERRORS as error:
            raise fault_from(error, f"{service}:{operation}") from error
        return answer


def with_retries(attempt: Callable[[], T]) -> T:
    for failures in itertools.count(1):
        try:
            return attempt()
        except AwsError as fault:
            if fault.outcome is Outcome.REFUSED or failures == ATTEMPTS:
                raise
        time.sleep(retry_pause(failures))
    raise AssertionError("unreachable")


def retry_pause(failures: int) -> float:
    return min(0.2 * 2.0 ** min(failures - 1, 5), 5.0) * random.uniform(0.5, 1.0)


def poll_pause(waited: float) -> float:
    """Polling adds at most a quarter to any wait over 80 ms, and settles at one call a second."""
    return min(max(waited / 4, 0.02), 1.0)


def _keep_raw_body(http_response: AWSResponse, parsed: Json, **_: object) -> None:
    parsed["RawBody"] = http_response.content
