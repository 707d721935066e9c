"""A plain loop over `shard(...)` gives one process's result, or says how it differs."""

import textwrap

import numpy as np
import pytest

from tests.train.on_ray.torch.comparing import assert_same_result, assert_says, both_ways, notices

pytestmark = pytest.mark.full

NET = "nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))"
LOADER = "DataLoader(TensorDataset(x, y, labels), 16, shuffle=True)"


def loop(loss="F.cross_entropy(out, kinds)", net=NET, loader=LOADER, before="", after=""):
    """49 rows in batches of 16, so one rank ends each epoch with none."""
    return f"""
model = {net}
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.01)
loader = {loader}
for epoch in range(2):
    for rows, wanted, kinds in shard(loader):
        optimizer.zero_grad()
{textwrap.indent(before, " " * 8)}
        out = model(rows)
        ({loss}).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 20.0)
        optimizer.step()
{textwrap.indent(after, " " * 8)}
del rows, wanted, kinds, out
"""


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(out, kinds, torch.tensor([1.0, 5.0, 0.2]), label_smoothing=0.1)",
        "F.mse_loss(out[:, :1], wanted).sqrt()",
        "F.kl_div(out.log_softmax(1), rows[:, :3].softmax(1), reduction='batchmean')",
        "F.binary_cross_entropy_with_logits(out, (rows[:, :3] > 0).float(), rows[:, 1:].abs())",
        "((out - wanted) ** 2).mean()",
        "((out - wanted) ** 2).sum(1).mean()",
        "((out - wanted) ** 2).sum() / max(1, len(rows))",
        "((out - wanted) ** 2).sum() / 16",
        "F.cross_entropy(out, kinds, reduction='sum')",
        "F.cross_entropy(out, kinds) * len(rows)",
        "out.abs().sum() / 9 + out.exp().mean() + sum(p.pow(2).sum() for p in model.parameters())",
    ],
)
def test_means_and_sums_over_rows_are_exact(shell, loss):
    assert_same_result(shell, loop(loss))


def test_ignored_labels_count_as_in_one_process(shell):
    cell = loop("F.cross_entropy(out, kinds, ignore_index=1)", loader=LOADER.replace("16", "25"))
    assert_same_result(shell, cell)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        ("((out - wanted) ** 2).mean().sqrt()", "not a mean or a sum"),
        ("(out - out.mean(0)).pow(3).mean()", "not a mean or a sum"),
        ("F.mse_loss(out, rows[:, 1:] - rows[:, 1:].mean(0))", "mean in line 11 works across"),
        ("F.cross_entropy(out, kinds.flip(0))", "flip in line 11 works across them"),
        ("(out.T @ out).mean()", "Mm combines them"),
        ("(out @ out.T).mean()", "pairs each row with the others"),
        ("(out.softmax(0) * wanted).mean()", "Softmax works across them"),
    ],
)
def test_a_loss_that_mixes_rows_is_named(shell, loss, cause):
    weights, _, said = both_ways(shell, loop(loss, loader=LOADER.replace("16", "25")))
    assert_says(said, [cause])
    assert weights > 1e-4


@pytest.mark.parametrize(
    "loss",
    [
        "(out - wanted).pow(2).sum() / 16 + epoch * out.abs().sum() / 9",
        "F.cross_entropy(out, kinds) + (out.abs().sum() / 9 if epoch else 0)",
    ],
)
def test_a_sum_that_counts_only_later_is_exact(shell, loss):
    assert_same_result(shell, loop(loss))


def test_what_cannot_be_checked_or_combined_is_said(shell):
    cell = loop("F.cross_entropy(out, kinds) + sum(row.pow(2).sum() for row in out)")
    assert_says(both_ways(shell, cell)[2], ["cannot be checked"])
    setup = f"net = {NET}; net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))"
    assert_says(both_ways(shell, loop(net="net"), setup)[2], ["gradient hook"])


def test_a_lazy_module_with_an_optimizer_from_the_session(shell):
    setup = "net = nn.LazyLinear(3); early = torch.optim.SGD(net.parameters(), 0.1)"
    cell = loop(net="net").replace("optimizer = torch", "optimizer = early or torch")
    assert_same_result(shell, cell, setup)
    assert shell["early"].param_groups[0]["params"][0] is shell["net"].weight


def test_a_state_that_is_carried_from_step_to_step(shell):
    cell = """
        model, state = nn.RNNCell(4, 1), None
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for rows, wanted in shard(DataLoader(TensorDataset(x, y), 16, drop_last=True)):
            optimizer.zero_grad()
            state = model(rows, None if state is None else state.detach())
            F.mse_loss(state, wanted).backward()
            optimizer.step()
    """
    assert_same_result(shell, cell)


def test_the_ranks_draw_alike_after_a_break(shell):
    cell = "next(iter(shard(DataLoader(x, 8, shuffle=True))))\n"
    wanted = shell.run(f"torch.manual_seed(1)\n{cell}torch.rand(1).item()").value
    shell.run("torch.manual_seed(1)")
    found = shell.run(f"%%distributed\n{cell}shard.gather(torch.rand(1).item())").value
    assert found == [wanted] * 2


def test_a_cell_that_replaces_its_loader_with_a_shard_runs_again(shell):
    shell.run("loader = DataLoader(x, 8)")
    cell = "%%distributed\nloader = shard(loader)\nshard.sum(sum(map(len, loader)))"
    assert [shell.run(cell).value for _ in range(2)] == [49, 49]


def test_without_the_check_a_sum_is_taken_for_a_mean(shell):
    cell = loop("F.cross_entropy(out, kinds, reduction='sum')")
    assert both_ways(shell, cell, options="--no-check")[0] > 1e-3


def test_batch_normalisation_uses_the_whole_batch(shell):
    net = (
        "nn.Sequential(nn.Linear(4, 8), nn.Unflatten(1, (2, 2, 2)), nn.BatchNorm2d(2), nn.Tanh(), "
        "nn.Flatten(), nn.BatchNorm1d(8, affine=False, momentum=None), nn.Linear(8, 3))"
    )
    assert_same_result(shell, loop(net=net, loader=LOADER.replace("16", "23")))


def test_a_branch_that_some_ranks_never_take_and_one_that_none_does(shell):
    setup = """
        class Branches(nn.Module):
            def __init__(self):
                super().__init__()
                self.usual, self.rare, self.unused = (nn.Linear(4, 3) for _ in range(3))
            def forward(self, rows):
                out, is_rare = self.usual(rows), rows[:, 0] > 1.2
                return out + self.rare(rows) * is_rare[:, None] if is_rare.any() else out
    """
    assert_same_result(shell, loop(net="Branches()"), setup)
    assert shell["model"].unused.weight.grad is None


def test_reentrant_checkpoints(shell):
    setup = """
        from torch.utils.checkpoint import checkpoint
        class Saving(nn.Sequential):
            def forward(self, rows):
                return checkpoint(self[1], self[0](rows).tanh(), use_reentrant=True)
    """
    assert_same_result(shell, loop(net="Saving(nn.Linear(4, 5), nn.Linear(5, 3))"), setup)


def test_buckets_leave_during_backward_between_machines(shell):
    net = "nn.Sequential(*map(nn.Linear, [4, 1100, 1100, 1100], [1100, 1100, 1100, 3]))"
    shell.run("%%distributed\nos.environ['GLUE_RAY_SHARED_MEMORY'] = '0'")
    try:
        assert_same_result(shell, loop(net=net))
    finally:
        shell.run("%%distributed\ndel os.environ['GLUE_RAY_SHARED_MEMORY']")


def test_a_break_and_a_loss_that_only_rank_0_computes(shell):
    alone = "if rank == 0: F.mse_loss(model(x)[:, :1], y)\n"
    after = f"{alone}shard.sum(1)\n{alone}if F.mse_loss(out, rows[:, 1:]) > 0: break"
    assert_same_result(shell, loop(after=after), "rank = 0; shard.sum = int")


def test_ranks_that_skip_different_batches_are_told(shell):
    cell = loop(before="if len(rows) < 1: continue")
    assert "all ranks must call backward()" in str(shell.attempt(f"%%distributed\n{cell}").error)


def test_a_rate_from_a_ranks_own_total_is_noticed(shell):
    cell = loop(after="optimizer.param_groups[0]['lr'] = 0.001 * (1 + len(rows))")
    assert "had come apart" in shell.run(f"%%distributed\n{cell}").err


def test_weights_start_equal_whatever_each_ranks_seed(shell):
    assert_same_result(shell, f"torch.manual_seed(rank)\n{loop()}", "rank = 0")


def test_each_row_gets_its_own_dropout_and_a_seeded_run_repeats(shell):
    cell = """%%distributed
torch.manual_seed(3)
masks = [F.dropout(torch.ones(len(rows), 64)) for rows in shard(DataLoader(x, 16))]
masks = torch.cat(shard.gather(torch.cat(masks)))"""
    assert_says(notices(shell.run(cell)), ["draws random numbers"])
    first = shell["masks"]
    assert len(first.unique(dim=0)) == 49
    shell.run(cell)
    assert shell["masks"].equal(first)


@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(Rows(), 8, shuffle=True)",
        "DataLoader(Rows(), 8, shuffle=True, num_workers=1, persistent_workers=True)",
        "DataLoader(Rows(), batch_sampler=[[3, 1, 2], [48], [0, 7]], collate_fn=np.array)",
        "DataLoader(Rows(), 8, sampler=range(40, 0, -3), drop_last=True)",
        "DataLoader(Stream(), 8)",
        "DataLoader(Rows(), 8, collate_fn=lambda rows: Boxed(torch.tensor(rows)))",
        "Doubling(Rows(), 8, shuffle=True)",
        "DataLoader(torch.arange(49).split(8), None)",
    ],
)
def test_the_parts_make_up_the_loaders_batches(shell, loader):
    shell.run("""
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 49
            def __getitem__(self, index): return index
        class Boxed:
            def __init__(self, rows): self.rows = rows
            def tolist(self): return self.rows.tolist()
        class Doubling(DataLoader):
            def __iter__(self): return (2 * batch for batch in super().__iter__())
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return iter(torch.randperm(49).tolist())
    """)
    cell = (
        f"torch.manual_seed(2); loader = {loader}\n"
        "parts = [[batch.tolist() for batch in shard(loader)] for _ in range(2)]\n"
    )
    shell.run(cell)
    wanted = shell["parts"]
    assert not notices(shell.run(f"%%distributed\n{cell}parts = shard.gather(parts)"))
    epochs = zip(*shell["parts"], strict=True)
    assert [[a + b for a, b in zip(*epoch, strict=True)] for epoch in epochs] == wanted


def test_each_rank_loads_only_its_own_rows(shell):
    shell.run("""
        %%distributed
        class Rows(torch.utils.data.Dataset):
            loaded = []
            def __len__(self): return 48
            def __getitem__(self, index):
                self.loaded.append(index)
                return np.random.rand()
        data = shard(DataLoader(Rows(), 8))
        drawn = torch.cat(shard.gather(torch.cat(list(data))))
        facts = len(data), len(data.dataset), [len(each) for each in shard.gather(Rows.loaded)]
    """)
    assert shell["facts"] == (6, 48, [30, 18])
    assert len(shell["drawn"].unique()) >= 45  # Only the first batch shows that they are drawn.


def test_a_loader_that_is_divided_already_is_refused(shell):
    cell = (
        "%%distributed\nlist(shard(DataLoader(x, sampler=torch.utils.data.DistributedSampler(x))))"
    )
    assert "already gives each rank rows of its own" in str(shell.attempt(cell).error)


@pytest.mark.parametrize(
    "data",
    [
        "(x, y[:, 0])",
        "(x.double().numpy(), y[:, 0].double().numpy())",
        "TensorDataset(x, y[:, 0])",
        "table, label='y'",
        "os.path.abspath('rows.pq'), label='y'",
    ],
)
def test_arrays_tables_and_parquet_give_tensors(shell, data):
    shell.run("""
        table = pd.DataFrame(x.double().numpy()).add_prefix("c").assign(y=y[:, 0].double().numpy())
        table.to_parquet("rows.pq")
    """)
    cell = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for rows, wanted in DATA:
            optimizer.zero_grad()
            (model(rows)[:, 0] - wanted).pow(2).sum().backward()
            optimizer.step()
    """
    shell.run("torch.manual_seed(1)")
    shell.run(cell.replace("DATA", "zip(x.split(16), y[:, 0].split(16))"))
    wanted = shell["model"].weight.detach().numpy()
    shell.run("torch.manual_seed(1)")
    cell = textwrap.dedent(cell).replace("DATA", f"shard({data}, batch_size=16)")
    assert not notices(shell.run(f"%%distributed\n{cell}"))
    np.testing.assert_allclose(shell["model"].weight.detach(), wanted, atol=1e-5)


def test_a_loop_that_converts_arrays_itself_still_gets_them(shell):
    shell.run("""
        %%distributed
        for rows in shard(np.ones((8, 2))):
            kind = torch.from_numpy(rows).dtype
    """)
    assert str(shell["kind"]) == "torch.float64"


def test_a_validation_loop_sums_its_totals(shell):
    cell = """
        correct = 0
        for rows, kinds in shard(DataLoader(TensorDataset(x, labels), 16)):
            correct += (rows[:, :3].argmax(1) == kinds).sum()
    """
    shell.run(cell)
    wanted, cell = shell["correct"], f"%%distributed\n{textwrap.dedent(cell)}"
    assert_says(notices(shell.run(cell)), ["Each rank has its own `correct`"])
    assert not notices(shell.run(f"{cell}totals = shard.sum({{'hits': correct, 'ranks': (1,)}})"))
    assert shell["totals"] == {"hits": wanted, "ranks": (2,)}


def test_a_loop_without_shard_says_that_nothing_was_divided(shell):
    cell = loop().replace("shard(loader)", "loader")
    assert_same_result(shell, cell, says=["each worker is doing all the work"])


def test_a_compiled_model(shell):
    net = "nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))"
    cell = loop(net=net, loader=LOADER.replace("16", "25"))
    cell = cell.replace("model(rows)", "torch.compile(model, backend='eager')(rows)")
    assert_same_result(shell, cell)


def test_the_panel_follows_the_loop(shell):
    lines = shell.run(f"%%distributed\n{loop()}").out.splitlines()
    assert "Epoch 2/2 - step 4/4" in lines[-1]
    assert "samples/s" in lines[-1]
    assert "loss: " in lines[-1]
