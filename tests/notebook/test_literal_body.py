import pytest

from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.notebook.magics.literal_body import read_literal

pytestmark = pytest.mark.no_ray


@pytest.mark.parametrize("body", ['```json\n{"a": 1}\n```', "\n```\r\n{'a': 1,}\r\n```\r\n"])
def test_a_body_may_be_pasted_with_its_code_fence(body):
    assert read_literal("%%configure", body, {}) == {"a": 1}


def test_a_fence_leaves_line_numbers_and_values_alone():
    with pytest.raises(SettingError, match="line 2"):
        read_literal("%%configure", '```\n{"a": }\n```', {})
    assert read_literal("%%configure", '{"a": """\n```\n"""}', {}) == {"a": "\n```\n"}
