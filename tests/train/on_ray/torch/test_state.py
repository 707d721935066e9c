"""Models, optimizers, settings and files, between the session and the workers."""

import os
import threading
import time
from pathlib import Path

import pytest

from glue_ray_magics.train.errors import StallError, WorkerDiedError, WorkerError
from tests.support.manual import snippets
from tests.train.on_ray.torch.comparing import STATE, gap, notices

pytestmark = pytest.mark.full

MAKE = """
torch.manual_seed(1)
model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
nn.utils.parametrizations.weight_norm(model[3])
first = model[0]
optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
loader = DataLoader(TensorDataset(x, y), 25, shuffle=True)
"""
TRAIN = """
for epoch in range({epochs}):
    for rows, wanted in shard(loader):
        optimizer.zero_grad()
        F.mse_loss(model(rows), wanted).backward()
        optimizer.step()
        {in_step}
    scheduler.step()
"""
EPOCH = TRAIN.format(epochs=1, in_step="")


def alone(shell, epochs):
    shell.run(MAKE + TRAIN.format(epochs=epochs, in_step=""))
    return shell.run(STATE).value


@pytest.mark.parametrize("made", ["", "%%distributed\n"])
def test_training_goes_on_in_turns_in_the_session_and_on_the_workers(shell, made):
    wanted = alone(shell, 4)
    shell.run(made + MAKE)
    model, weight = shell["model"], shell["first"].weight
    for place in ("%%distributed\n", "", "%%distributed\n", "%%distributed\n"):
        assert not shell.run(place + EPOCH).err.replace("workers restart", "").count("Warning")
    assert shell["model"] is model
    assert model[0] is shell["first"]
    assert shell["optimizer"].param_groups[0]["params"][0] is weight is model[0].weight
    assert shell["scheduler"].optimizer is shell["optimizer"]
    assert gap(shell.run(STATE).value, wanted) < 1e-4


def test_the_seed_and_the_default_type_hold(shell):
    shell.run("torch.set_default_dtype(torch.float64); torch.manual_seed(7)")
    try:
        found = shell.on_ranks("torch.rand(2)")
        wanted = shell.run("torch.manual_seed(7); torch.rand(2)").value
    finally:
        shell.run("torch.set_default_dtype(torch.float32)")
    assert [each.tolist() for each in found] == [wanted.tolist()] * 2


def test_the_process_group_and_its_variables_are_ready(shell):
    shell.run("""
        %%distributed
        import torch.distributed as dist
        was_ready = dist.is_initialized()
        dist.init_process_group("gloo")
        total = torch.ones(1, device=device)
        dist.all_reduce(total)
        dist.destroy_process_group()
        seen = shard.gather([os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")])
    """)
    assert (shell["was_ready"], shell["total"].item()) == (True, 2)
    assert shell["seen"] == [["0", "2", "127.0.0.1"], ["1", "2", "127.0.0.1"]]
    assert "device" not in shell.names
    assert "RANK" not in os.environ
    shell.run("device = 'mine'")
    assert shell.on_ranks("(torch.__name__, device)") == [("torch", "mine")] * 2


def test_the_store_and_gloo_listen_on_the_nodes_address_alone(shell):
    shell.run("import psutil")
    sockets = "torch and psutil.Process().net_connections()"
    listening = shell.on_ranks(f"[each.laddr for each in {sockets} if each.status == 'LISTEN']")
    port = int(shell.on_ranks("torch and os.environ['MASTER_PORT']")[0])
    assert ("127.0.0.1", port) in listening[0]
    assert {address.ip.rpartition(":")[2] for each in listening for address in each} == {
        "127.0.0.1"
    }


def test_torch_save_writes_once_and_load_reads_it(shell):
    shell.run("""
        %%distributed
        class Noted:
            def __reduce__(self):
                os.mkdir(f"saved-by-{rank}")
                return int, (5,)
        torch.save(Noted(), "all.pt")
        if rank == 0:
            torch.save(torch.ones(1), "first.pt")
        torch.save(torch.tensor(rank), f"part{rank}.pt")
        loaded = shard.gather(torch.load("all.pt", weights_only=False))
    """)
    assert shell["loaded"] == [5, 5]
    assert sorted(os.listdir()) == ["all.pt", "first.pt", "part0.pt", "part1.pt", "saved-by-0"]
    assert shell.run("torch.load('part1.pt').item()").value == 1


def test_a_shape_error_shows_the_users_line(shell):
    shell.run(MAKE)
    error = shell.attempt(
        f"%%distributed\n{EPOCH.replace('model(rows)', 'model(rows[:, :2])')}"
    ).error
    assert isinstance(error, WorkerError)
    assert "shapes cannot be multiplied" in str(error)
    assert "model(rows[:, :2])" in error.trace
    assert not notices(shell.run(f"%%distributed\n{EPOCH}"))


def interrupt_once(path, interrupt):
    def wait():
        deadline = time.monotonic() + 120
        while not Path(path).exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        interrupt()

    threading.Thread(target=wait, daemon=True).start()


# Epochs this short keep the session busy with their events, so many stops find a bad moment.
@pytest.mark.parametrize("stops", [3, pytest.param(100, marks=pytest.mark.soak)])
def test_a_stop_halts_all_ranks_at_one_step_and_keeps_the_model(shell, interrupt, stops):
    loop = TRAIN.format(epochs=10**6, in_step="if epoch == 2: open('begun', 'w').close()")
    workers = shell.on_ranks("os.getpid()")
    for _ in range(stops):
        Path("begun").unlink(missing_ok=True)
        interrupt_once("begun", interrupt)
        assert isinstance(shell.attempt(f"%%distributed\n{MAKE}{loop}").error, KeyboardInterrupt)
        steps = shell["model"][1].num_batches_tracked.item()
        assert steps == shell["optimizer"].state[shell["first"].weight]["step"] > 4
        assert shell.on_ranks("int(model[1].num_batches_tracked)") == [steps] * 2
        assert shell.on_ranks("os.getpid()") == workers


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_after_a_death_the_session_goes_on_from_the_last_epoch(shell, victim):
    wanted = alone(shell, 2)
    loop = TRAIN.format(epochs=9, in_step=f"if (epoch, rank) == (2, {victim}): os._exit(1)")
    error = shell.attempt(f"%%distributed\n{MAKE}{loop}").error
    assert isinstance(error, WorkerDiedError)
    assert "`model`, `optimizer`, `scheduler` as of the end of epoch 2. To go on" in str(error)
    assert gap(shell.run(STATE).value, wanted) < 1e-4
    assert shell["scheduler"].last_epoch == 2
    assert shell["optimizer"].param_groups[0]["params"][0] is shell["model"][0].weight


@pytest.mark.soak
@pytest.mark.parametrize("wait", ["", "; torch.distributed.barrier()"])
def test_a_stall_names_the_rank_and_its_line(shell, monkeypatch, wait):
    monkeypatch.setenv("GLUE_RAY_STALL_TIMEOUT", "4")
    loop = TRAIN.format(epochs=2, in_step=f"time.sleep(60 * rank){wait}")
    error = shell.attempt(f"%%distributed\n{MAKE}{loop}").error
    assert isinstance(error, StallError)
    assert "Rank 1 is stalled at line 16: time.sleep(60 * rank)" in str(error)


def test_keras_then_pytorch_then_keras_keep_their_variables(shell):
    shell.run("from tensorflow import keras; features, targets = x.numpy(), y.numpy()")
    fit = "%%distributed\nline.fit(features, targets, batch_size=49, verbose=0);"
    shell.run("line = keras.Sequential([keras.layers.Dense(1)]); line.compile('sgd', 'mse')")
    shell.run(f"{fit}\nkept = (n for n in [4])")
    shell.run(f"%%distributed\n{MAKE}{EPOCH}")
    shell.run(fit)
    assert int(shell["line"].optimizer.iterations) == 2
    assert shell.on_ranks("next(kept), scheduler.last_epoch".join("()")) == [(4, 1)] * 2


def test_the_manuals_snippets_run_in_order_with_no_notice(shell):
    said = [line for cell in snippets("docs/pytorch.md") for line in notices(shell.run(cell))]
    assert not said
    assert shell["accuracy"] > 0.9
