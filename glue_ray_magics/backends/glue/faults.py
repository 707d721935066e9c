"""Sorts what boto3 raises: whether to try again, whether AWS may have acted, and what to say."""

from __future__ import annotations

import re
from enum import Enum, auto

from botocore import exceptions

from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import ClusterError

AWS_ERRORS = (exceptions.BotoCoreError, exceptions.ClientError)

_THROTTLED = {
    "ThrottlingException",
    "Throttling",
    "TooManyRequestsException",
    "RequestLimitExceeded",
    "ResourceNumberLimitExceededException",
    "ConcurrentModificationException",
    "SlowDown",
}
_DENIED = {"AccessDeniedException", "AccessDenied"}
_BAD_CREDENTIALS = {
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSignatureException",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
}
_SIGN_IN = "Sign in (such as with `aws sso login`), or choose credentials with %profile."
_NO_TIMEOUT = '%%configure {"timeout": null}'
_RAY_CLOSED = (
    "AWS does not let this account start Glue for Ray sessions. Glue for Ray has been closed to "
    "new customers since 2026-04-30, and existing ones have it only in us-east-1, us-east-2, "
    "us-west-2, eu-west-1 and ap-northeast-1. The same notebook runs on this machine with "
    "%cluster local, and on any Ray cluster, such as KubeRay on EKS, with %cluster URL."
)


class Outcome(Enum):
    """What became of a failed request, which decides whether it may be sent again."""

    REFUSED = auto()  # and would be again
    NOT_TAKEN = auto()  # throttled, or never sent
    BROKE = auto()  # AWS is done with the request, but may have acted on it
    UNKNOWN = auto()  # the request may be on its way even now


class AwsError(ClusterError):
    """A failed call, with the error code that AWS gave, if any."""

    def __init__(self, message: str, outcome: Outcome, code: str = "") -> None:
        super().__init__(message)
        self.outcome = outcome
        self.code = code

    @property
    def may_have_acted(self) -> bool:
        return self.outcome in (Outcome.BROKE, Outcome.UNKNOWN)

    @property
    def blames_credentials(self) -> bool:
        return self.code in _BAD_CREDENTIALS


def fault_from(error: Exception, action: str) -> AwsError:
    """`action` is the IAM action that was tried, such as glue:GetSession."""
    if isinstance(error, exceptions.ClientError):
        return _answered(error, action)
    reason = redact(str(error)).rstrip(".")
    if isinstance(error, exceptions.NoCredentialsError):
        return AwsError(f"No AWS credentials were found. {_SIGN_IN}", Outcome.REFUSED)
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in reason:
        return AwsError(
            f"The certificate of AWS's endpoint is not trusted: {reason}. "
            "Behind a proxy with its own authority, name that in AWS_CA_BUNDLE.",
            Outcome.REFUSED,
        )
    unsent = (
        exceptions.EndpointConnectionError,
        exceptions.ConnectTimeoutError,
        exceptions.ProxyConnectionError,
    )
    if isinstance(error, unsent):
        return AwsError(
            f"{action} cannot reach AWS: {reason}. Check the network, %region and %endpoint.",
            Outcome.NOT_TAKEN,
        )
    cut = (exceptions.HTTPClientError, exceptions.ConnectionError, exceptions.IncompleteReadError)
    if isinstance(error, cut):
        return AwsError(f"{action} got no answer from AWS: {reason}.", Outcome.UNKNOWN)
    if re.search("Credential|SSO|Token|Login", type(error).__name__):
        return AwsError(
            f"The AWS credentials cannot be used: {reason}. {_SIGN_IN}", Outcome.REFUSED
        )
    return AwsError(f"{action} failed: {reason}.", Outcome.REFUSED)


def _answered(error: exceptions.ClientError, action: str) -> AwsError:
    code = error.response.get("Error", {}).get("Code", "")
    said = redact(error.response.get("Error", {}).get("Message") or "no reason given").rstrip(".")
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    refresh_failed = error.operation_name.startswith("AssumeRole")
    if refresh_failed:  # while signing, so the call itself was never sent
        action = f"sts:{error.operation_name}"

    message, outcome = f"{action} failed with {code}: {said}.", Outcome.REFUSED
    if "not allowed to submit glue ray" in said.lower():
        message = _RAY_CLOSED
    elif "timeout not supported" in said.lower():
        message = f"Glue does not take %timeout here: {said}. Unset it: {_NO_TIMEOUT}"
    elif code in _DENIED:
        named = re.search(r"not authorized to perform:? (\w+:\w+)", said)
        message = (
            f"Access denied: the caller needs the IAM action {named[1] if named else action}. "
            f"AWS said: {said}."
        )
    elif code in _BAD_CREDENTIALS:
        message = f"AWS does not accept the credentials ({code}: {said}). {_SIGN_IN}"
    elif code in _THROTTLED or status == 429 or (refresh_failed and status >= 500):
        outcome = Outcome.NOT_TAKEN
    elif code == "OperationTimeoutException" or status in (408, 502, 504):
        outcome = Outcome.UNKNOWN
    elif code == "InternalServiceException" or status >= 500:
        outcome = Outcome.BROKE
    return AwsError(message, outcome, code)
