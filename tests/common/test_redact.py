import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glue_ray_magics.common.redact import redact, redact_value

pytestmark = pytest.mark.no_ray


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:hunter2@host/simple", "https://****@host/simple"),
        ("https://hunter2@host", "https://****@host"),
        ("https://me@corp.example:hun@ter/2@host:8265/x", "https://****@host:8265/x"),
        ("kit @ git+https://me:hunter2@host/kit@main", "kit @ git+https://****@host/kit@main"),
        ("https://a:1x@one/a.whl,https://b:2y@two/b", "https://****@one/a.whl,https://****@two/b"),
        ("https://h/a.whl?X-Amz-Signature=abc&x=1", "https://h/a.whl?X-Amz-Signature=****&x=1"),
        ("https://h/a.whl?sig=abc", "https://h/a.whl?sig=****"),
        ('{"--db-password": "two words"}', '{"--db-password": "****"}'),
        ("AWS_SECRET_ACCESS_KEY=abc/def x=1", "AWS_SECRET_ACCESS_KEY=**** x=1"),
        ("run --api-token hunter2 --fast", "run --api-token **** --fast"),
        ("Authorization: Bearer abcdefgh123", "Authorization: Bearer ****"),
        ("key AKIA" + "A" * 16, "key ****"),
    ],
)
def test_secrets_are_masked(text, shown):
    assert redact(text) == shown
    assert redact(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "tokenizers==0.20, secretstorage==3.3, google-auth>=2, max_tokens=5",
        "git+https://host/kit@main",
        "git+https://host:8443/kit@main",
        "git+ssh://git@host/kit",
        "http://head:8265 is kept by me@corp.example",
        "arn:aws:iam::123456789012:role/Name",
        "Unable to locate credentials: sign in",
    ],
)
def test_other_text_is_unchanged(text):
    assert redact(text) == text


def test_a_value_is_masked_by_its_name():
    names = ["--api-key", "DB_PASSWORD", "HF_TOKEN", "--openai_key", "--stage", "--tokenizer"]
    assert [redact_value(name, "v") for name in names] == ["****"] * 4 + ["v"] * 2


@settings(derandomize=True, deadline=None)
@given(st.text("Zz!$%&'()*+,;=:@/#?", max_size=12))
def test_no_part_of_a_password_in_a_url_survives(middle):
    assert "Q" not in redact(f"cannot reach https://me:Q{middle}Q@host:8265/path, sorry")
