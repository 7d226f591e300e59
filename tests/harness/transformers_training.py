"""A tiny Hugging Face classifier, with its data and its Trainer."""

import importlib.metadata

import torch
from packaging.version import Version

IS_OLD = Version(importlib.metadata.version("transformers")) < Version("5.5")
SIZE, BATCH = 24, 8


def samples(count):
    tokens = torch.randint(1, 30, (count, 5), generator=torch.Generator().manual_seed(count))
    # The first token is the sample's index.
    tokens[:, 0] = torch.arange(count)
    return [{"input_ids": row, "labels": int(row[1] % 2)} for row in tokens]


def score(prediction):
    logits, labels = map(torch.tensor, (prediction.predictions, prediction.label_ids))
    return {"score": torch.nn.functional.cross_entropy(logits, labels).item()}


def trainer_for(folder, ranks, callbacks=(), validation=None, **arguments):
    import transformers

    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=30,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.5,
    )
    defaults = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": BATCH // ranks,
        "learning_rate": 0.1,
        "optim": "sgd",
        # Otherwise the Trainer multiplies this model's loss by the number of ranks.
        "average_tokens_across_devices": False,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "use_cpu": True,
        "disable_tqdm": True,
        "ddp_find_unused_parameters": False,
    }
    return transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=samples(SIZE),
        eval_dataset=validation or samples(7),
        compute_metrics=score,
        callbacks=list(callbacks),
    )
