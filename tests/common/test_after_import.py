import importlib
import sys

import pytest

from glue_ray_magics.common.after_import import after_any_import

pytestmark = pytest.mark.no_ray


def test_a_library_is_acted_on_though_the_one_that_imported_it_fails(tmp_path, monkeypatch):
    (tmp_path / "outer_kit.py").write_text("import inner_kit\nraise ImportError('too old')")
    (tmp_path / "inner_kit.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    after_any_import(["outer_kit", "inner_kit"], lambda module: seen.append(module.__name__))
    with pytest.raises(ImportError, match="too old"):
        importlib.import_module("outer_kit")
    del sys.modules["inner_kit"]
    assert seen == ["inner_kit"]
