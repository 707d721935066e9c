"""Notebooks written for Glue that import its packages, through real kernels."""

import json
import os

import nbformat
import pandas as pd
import pytest
from moto.s3.models import S3Backend

from tests.cluster.environment.index import build_wheel
from tests.support.s3 import stand_in_for_s3

REVIEWS = (
    "parquet/product_category=Gift_Card/"
    "part-00000-495c48e6-96d6-4650-aa65-3c36a3516ddd.c000.snappy.parquet"
)


def only_from(wheels):
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels}


@pytest.fixture
def wheels(tmp_path):
    build_wheel(tmp_path / "wheels", "modin", "0.30", extras=["ray"])
    return tmp_path / "wheels"


@pytest.mark.full
def test_a_glue_notebook_gets_modin_in_cells_and_tasks(open_notebook, wheels):
    notebook = open_notebook(env=only_from(wheels))
    notebook.run("%glue_ray")
    result = notebook.run("def version():\n    import modin\n    return modin.VERSION\nversion()")
    assert result.value == "'0.30'"
    assert "Installing modin on this session" in result.stderr
    assert notebook.evaluate("ray.get(ray.remote(version).remote())") == "0.30"


@pytest.mark.in_memory
@pytest.mark.parametrize("settings", ["%idle_timeout 5", "%glue_ray\n%glue_packages off"])
def test_another_notebook_gets_nothing(open_notebook, wheels, settings):
    notebook = open_notebook(env=only_from(wheels))
    notebook.run(settings)
    assert notebook.fail("import modin").ename == "ModuleNotFoundError"


@pytest.mark.soak
@pytest.mark.parametrize(("before", "engine"), [("", "RAY"), ("import pandas", "PYTHON")])
def test_the_modin_sample_runs_unedited(open_notebook, monkeypatch, before, engine):
    """The folder holds that notebook of aws-samples-for-ray, and the real packages' wheels."""
    wheels = os.environ.get("MODIN_SAMPLE_DIR")
    if not wheels:
        pytest.skip("needs MODIN_SAMPLE_DIR: the sample, and `pip download 'awswrangler[modin]'`")
    rows = [{"review_id": f"R{stars}", "star_rating": stars} for stars in (5, 2, 5)]
    # Moto's S3 Select reads no Parquet.
    answer = [f"{json.dumps(row)}\n".encode() for row in rows if row["star_rating"] >= 5]
    monkeypatch.setattr(S3Backend, "select_object_content", lambda *_, **__: (answer, 1))
    sample = nbformat.read(os.path.join(wheels, "aws-sdk-for-pandas-modin-ray.ipynb"), 4)
    cells = [cell.source for cell in sample.cells if cell.cell_type == "code" and cell.source]
    cells.insert(cells.index("import awswrangler as wr"), before)
    with stand_in_for_s3(monkeypatch) as s3:
        s3.create_bucket(Bucket="amazon-reviews-pds")
        s3.put_object(
            Bucket="amazon-reviews-pds", Key=REVIEWS, Body=pd.DataFrame(rows).to_parquet()
        )
        notebook = open_notebook(env=only_from(wheels))
        text = "\n".join(notebook.run(cell).text for cell in cells)
        assert f"EngineEnum.{engine}" in text
        assert notebook.evaluate("type(df).__module__").startswith("pandas" if before else "modin")
        assert notebook.evaluate("list(map(int, df['star_rating']))") == [5, 5]
