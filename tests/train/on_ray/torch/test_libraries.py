"""Code that distributes for itself uses our group, and its gradients are combined only once."""

import importlib.util

import pytest

from tests.train.on_ray.torch.comparing import STATE, assert_says, gap, notices

pytestmark = pytest.mark.full

# Without shuffling, two ranks with 8 rows each take the batches of one process with 16.
SETUP = """
torch.manual_seed(1)
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
data = TensorDataset(x[:48], y[:48])
loader = DataLoader(data, {rows})
optimizer = torch.optim.SGD(model.parameters(), 0.05)
"""
LOOP = """
for rows, wanted in {batches}:
    optimizer.zero_grad()
    loss = F.mse_loss(model(rows), wanted)
    {backward}
    optimizer.step()
"""
PLAIN = LOOP.format(batches="loader", backward="loss.backward()")
SAMPLED = (
    "loader = DataLoader(data, 8, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))"
)
NO_CHILDREN = "\nimport psutil\nassert not psutil.Process().children()"
GLOBAL = "with 8 rows on each of 2, the global batch is 16"
LIGHTNING = """
import lightning as L
class Lit(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net
    def training_step(self, batch, index):
        return F.mse_loss(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)
lit = Lit(model)
trainer = L.Trainer(
    max_epochs=1, logger=False, enable_checkpointing=False, use_distributed_sampler=False, {options}
)
trainer.fit(lit, loader)
"""
CELLS = {
    "ddp": f"{SAMPLED}\nmodel = nn.parallel.DistributedDataParallel(model){PLAIN}",
    "accelerate": "from accelerate import Accelerator\naccelerator = Accelerator()\n"
    "model, optimizer, loader = accelerator.prepare(model, optimizer, loader)"
    + LOOP.format(batches="loader", backward="accelerator.backward(loss)"),
    "lightning-fabric": "from lightning import Fabric\nfabric = Fabric()\nfabric.launch()\n"
    "model, optimizer = fabric.setup(model, optimizer)\nloader = fabric.setup_dataloaders(loader)"
    + LOOP.format(batches="loader", backward="fabric.backward(loss)"),
    "lightning": SAMPLED + LIGHTNING.format(options=""),
    "lightning-notebook": SAMPLED + LIGHTNING.format(options="devices=4, strategy='ddp_notebook'"),
}


def require(name):
    library = name.partition("-")[0]
    if library != "ddp" and not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed; run make setup-full")


def one_process(shell):
    shell.run(SETUP.format(rows=16) + PLAIN)
    wanted = shell.run(STATE).value
    shell.run(SETUP.format(rows=8))
    return wanted


@pytest.mark.parametrize("name", CELLS)
def test_it_trains_as_one_process_with_the_global_batch(shell, name):
    require(name)
    wanted = one_process(shell)
    model = shell["model"]
    said = shell.run(f"%%distributed\n{CELLS[name]}{NO_CHILDREN}").err
    assert said.count(GLOBAL) == 1
    assert "Nothing was divided" not in said
    assert shell["model"] is model
    assert type(shell["optimizer"]).__module__ == "torch.optim.sgd"
    assert gap(shell.run(STATE).value, wanted) < 1e-5


def test_a_wrapped_model_in_a_loop_over_shard_is_weighted_by_rows(shell):
    wanted = one_process(shell)
    loop = LOOP.format(batches="shard(DataLoader(data, 16))", backward="loss.backward()")
    said = notices(
        shell.run(f"%%distributed\nmodel = nn.parallel.DistributedDataParallel(model){loop}")
    )
    assert not said
    assert gap(shell.run(STATE).value, wanted) < 1e-5


@pytest.mark.parametrize("batches", ["loader", "shard(DataLoader(data, 16))"])
def test_a_fully_sharded_model_trains_and_stays_with_a_notice(shell, batches):
    wanted = one_process(shell)
    outcome = shell.run(f"""%%distributed
from torch.distributed.fsdp import fully_shard
{SAMPLED}
fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
{LOOP.format(batches=batches, backward="loss.backward()")}
whole = {{name: each.full_tensor().double().numpy() for name, each in model.state_dict().items()}}
""")
    stays = ["`model` stays on the workers", "`optimizer` stays on the workers"]
    assert_says(notices(outcome), [GLOBAL] * (batches == "loader") + stays)
    assert gap(shell["whole"], wanted) < 1e-5


def test_hugging_faces_trainer(shell):
    require("transformers")
    setup = """
        import transformers
        torch.manual_seed(1)
        config = transformers.BertConfig(
            vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2,
            intermediate_size=8, hidden_dropout_prob=0, attention_probs_dropout_prob=0,
        )
        model = transformers.BertForSequenceClassification(config)
        rows = [{"input_ids": torch.randint(20, (5,)), "labels": n % 2} for n in range(16)]
    """
    cell = """
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size={}, num_train_epochs=2, optim="sgd", learning_rate=0.5,
    save_strategy="no", report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
    average_tokens_across_devices=False,
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
steps = trainer.train().global_step
"""
    shell.run(setup)
    before = shell.run(STATE).value
    shell.run(cell.format(16))
    wanted = shell.run(STATE).value
    shell.run(setup)
    assert GLOBAL in shell.run(f"%%distributed{cell.format(8)}{NO_CHILDREN}").err
    assert shell["steps"] == 2
    assert gap(shell.run(STATE).value, wanted) < 1e-5 < gap(before, wanted)
