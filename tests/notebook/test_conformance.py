"""Jupyter's own checks of a kernel."""

import jupyter_kernel_test
import pytest

pytestmark = pytest.mark.no_ray


@pytest.fixture(scope="module", autouse=True)
def _sessions_in_memory(memory_variables):
    """The checks start their kernel before any fixture of a single test."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in memory_variables.items():
            patch.setenv(name, value)
        yield


class GlueRayKernelTests(jupyter_kernel_test.KernelTests):
    kernel_name = "glue_ray"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello')", "%number_of_workers 2")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x * 2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError('expected')"
    code_execute_result = ({"code": "1+2+3", "result": "6"},)
    code_display_data = (
        {"code": "from IPython.display import *; display(HTML('<b>b</b>'))", "mime": "text/html"},
    )
    code_history_pattern = "1?2*"
    # Stock ipykernel fails the check of "range": IPython numbers the current session 0 there.
    supported_history_operations = ("tail", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        # These checks count outputs, and a session's start has one of its own.
        cls.kc.execute_interactive("import os", timeout=200, output_hook=lambda message: None)
