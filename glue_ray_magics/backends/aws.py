"""The notebook's own AWS identity, for Glue and for S3."""

from __future__ import annotations

import os
from functools import cache
from typing import TYPE_CHECKING, Any

from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.settings.settings import Settings

if TYPE_CHECKING:
    import boto3
    import botocore.loaders
    import botocore.session


def aws_session(settings: Settings) -> boto3.Session:
    """boto3's credential chain with %profile, %region and %%assume_role applied. Calls nothing."""
    import boto3
    from botocore.exceptions import ConfigParseError, ProfileNotFound

    assumed = settings["assume_role"]
    keys = assumed if isinstance(assumed, dict) else {}
    try:
        session = boto3.Session(
            botocore_session=_core(settings["profile"]), region_name=settings["region"], **keys
        )
    except ProfileNotFound as error:
        raise SettingError(
            f"{error}. Give %profile one that `aws configure list-profiles` shows."
        ) from error
    except ConfigParseError as error:
        raise SettingError(f"{error}. Repair that file.") from error
    return _assuming(session, assumed) if isinstance(assumed, str) else session


def _assuming(source: boto3.Session, role_arn: str) -> boto3.Session:
    """A session that assumes the role at its first call, and again before that expires."""
    import boto3
    from botocore import credentials

    def assume() -> Any:
        granted = source.client("sts").assume_role(
            RoleArn=role_arn, RoleSessionName="AssumeRoleSession"
        )["Credentials"]
        return {
            "access_key": granted["AccessKeyId"],
            "secret_key": granted["SecretAccessKey"],
            "token": granted["SessionToken"],
            "expiry_time": granted["Expiration"].isoformat(),
        }

    class AssumedRole(credentials.CredentialProvider):
        """Gives botocore the role's credentials, which it renews before they run out."""

        METHOD = "assume-role"

        def load(self) -> Any:
            return credentials.DeferredRefreshableCredentials(assume, "assume-role")

    profile = source.profile_name if source.profile_name in source.available_profiles else None
    core = _core(profile)
    core.register_component("credential_provider", credentials.CredentialResolver([AssumedRole()]))
    return boto3.Session(botocore_session=core, region_name=source.region_name)


def _core(profile: str | None) -> botocore.session.Session:
    import botocore.session

    core = botocore.session.Session(profile=profile)
    core.get_scoped_config()  # raises now for a missing profile, rather than at the first call
    core.register_component("data_loader", _shared_loader(os.environ.get("AWS_DATA_PATH")))
    return core


@cache
def _shared_loader(data_path: str | None) -> botocore.loaders.Loader:
    """Reading the services' models is most of what a new session's first call costs."""
    import botocore.loaders

    return botocore.loaders.create_loader(data_path)
