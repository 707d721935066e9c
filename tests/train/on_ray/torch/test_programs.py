"""Whole programs give one process's weights, or say why not."""

import re
from pathlib import Path

import pytest

from tests.train.on_ray.torch.comparing import assert_says, both_ways

PROGRAMS = sorted((Path(__file__).parents[3] / "programs" / "torch").glob("*.py"))
DRAWS, MIXES = "draws random numbers", "mixes the rows"
DIFFER = {
    "dcgan": DRAWS,
    "imbalanced_classes": DRAWS,
    "vae": DRAWS,
    "mixture_of_experts": MIXES,
    "siamese_contrastive": MIXES,
    "unet_dice_checkpointing": MIXES,
}
PADDED = {"embedding_bag_text", "lstm_tagger"}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
@pytest.mark.parametrize(
    "workers", [pytest.param(3, marks=pytest.mark.full), pytest.param(2, marks=pytest.mark.soak)]
)
def test_a_program(shell, program, workers):
    parts = dict(re.findall(r"^# %% (\w+)\n(.*?)(?=^# %% |\Z)", program.read_text(), re.M | re.S))
    weights, history, said = both_ways(
        shell, parts["train"], parts["setup"], f"--workers {workers}"
    )
    others = [line for line in said if not line.startswith("Each rank has its own")]
    if program.stem in DIFFER:
        assert_says(others, [DIFFER[program.stem]])
        assert weights > 1e-4
    else:
        assert_says(others, ["differ in shape"] * (program.stem in PADDED))
        assert weights < 1e-4
        assert history < 1e-4 or "`history`" in said[-1]
