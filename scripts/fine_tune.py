"""Fine-tunes a small pretrained model with Hugging Face's `Trainer` under `%%distributed`.

python -m scripts.fine_tune MODEL   # a hub's name or a folder, such as distilbert-base-uncased
"""

from __future__ import annotations

import argparse
import tempfile

from tests.support.notebook import Notebook

SETUP = """
import itertools, torch, transformers
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained({name!r})
model = transformers.AutoModelForSequenceClassification.from_pretrained({name!r}, num_labels=2)
things = "film book meal trip song game room show".split()
verdicts = ["awful dull poor terrible boring weak", "great lovely superb good wonderful fine"]

def examples(words):
    rows = itertools.product(things, words, (0, 1))
    return [
        dict(tokenizer(f"the {{thing}} was {{verdicts[label].split()[word]}}"), labels=label)
        for thing, word, label in rows
    ]

def accuracy(rows):
    batch = transformers.DataCollatorWithPadding(tokenizer)(rows)
    return float((model.eval()(**batch).logits.argmax(1) == batch["labels"]).float().mean())

training, unseen = examples(range(4)), examples(range(4, 6))
"""
TRAIN = """%%distributed
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=8, num_train_epochs=6, learning_rate=1e-4,
    save_strategy="no", disable_tqdm=True,
)
transformers.Trainer(model, arguments, train_dataset=training, processing_class=tokenizer).train();
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder, Notebook(folder) as notebook:
        notebook.run(SETUP.format(name=name))
        before = notebook.evaluate("accuracy(unseen)")
        print(notebook.run(TRAIN).text)
        after = notebook.evaluate("accuracy(unseen)")
    print(f"Accuracy in the session, on words not trained on: {before:.2f}, and then {after:.2f}.")
    if not after > before:
        raise SystemExit("The model has not learned.")


if __name__ == "__main__":
    main()
