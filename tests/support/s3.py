"""Moto's server, as a stand-in for S3."""

import contextlib
import logging

import boto3
from moto.server import ThreadedMotoServer

BUCKET = "training"


@contextlib.contextmanager
def stand_in_for_s3(monkeypatch):
    """Points this process, and those that it then starts, at it. Yields a client."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    try:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket=BUCKET)
        yield client
        client_objects = client.list_objects_v2(Bucket=BUCKET).get("Contents", [])
        for item in client_objects:  # Moto keeps them for the whole process.
            client.delete_object(Bucket=BUCKET, Key=item["Key"])
    finally:
        server.stop()
