"""An epoch of `lodflow finetune`, beside PyTorch with dynamic padding.

    pip install transformers torch
    python benchmarks/finetune.py --file train.csv --label category

Both take the same shuffled batches of about 32 texts, with dropout, clipping and AdamW. PyTorch
pads each to its longest text, and uses its fused AdamW. Three first steps are not timed.
"""

import time
from functools import partial

import numpy as np
import sample_texts
import turns

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WARM_UP = 3


def with_pytorch(training):
    import torch
    import transformers

    labels = len(training.model.labels)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(MODEL, num_labels=labels).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)

    def step(batch):
        examples = [training.examples[at] for at in batch]
        rows = [torch.from_numpy(x.ids).long() for x in examples]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        labels = torch.tensor([int(x.labels[0]) for x in examples])
        loss = model(ids, attention_mask=ids > 0, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def measure(arguments, side):
    from lodflow import models
    from lodflow.models import finetuning

    if arguments.file is None:
        texts = sample_texts.from_manual(10_000)
        labels = list(map(str, np.random.default_rng(0).integers(77, size=len(texts))))
    else:
        texts, labels = (
            sample_texts.column(arguments.file, x) for x in (arguments.text, arguments.label)
        )
    classifier = models.Classifier(models.load(MODEL, "classify", labels=sorted(set(labels))))
    examples = finetuning.classified(classifier, texts, labels)
    training = finetuning.Training(classifier.model.train(), examples, seed=0)
    step = training.take_step if side == "lodflow" else with_pytorch(training)
    batches = training.batches(0)
    for batch in batches[:WARM_UP]:
        step(batch)
    began, timed = time.perf_counter(), batches[: arguments.steps]
    for batch in timed:
        step(batch)
    return {"seconds": time.perf_counter() - began, "steps": len(timed)}


def main():
    parser = turns.parser_for(__doc__, ["lodflow", "torch"])
    sample_texts.add_arguments(parser)
    parser.add_argument("--label", default="label", metavar="COLUMN")
    parser.add_argument("--steps", type=int, help="time only the epoch's first steps")
    arguments = parser.parse_args()
    results = turns.run(arguments, partial(measure, arguments))
    rows = {
        side: [str(rounds[0]["steps"]), f"{min(x['seconds'] for x in rounds):.1f}"]
        for side, rounds in results.items()
    }
    turns.print_table("Side", ["Steps", "Seconds"], rows)


if __name__ == "__main__":
    main()
