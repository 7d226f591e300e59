"""A Hugging Face Trainer script, which knows nothing of Optuna."""

import argparse
import os

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--epochs", type=int, default=os.environ.get("EPOCHS", 3))
parser.add_argument("--output_dir", default="output")
parser.add_argument("--report_to", default="none")
args = parser.parse_args()

torch.manual_seed(0)
config = transformers.BertConfig(
    vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
)
samples = [{"input_ids": [1 + i % 2] * 4, "labels": i % 2} for i in range(32)]
options = transformers.TrainingArguments(
    args.output_dir,
    report_to=args.report_to,
    learning_rate=args.lr,
    lr_scheduler_type="constant",
    num_train_epochs=args.epochs,
    per_device_train_batch_size=4,
    eval_strategy="epoch",
    logging_strategy="epoch",
    save_strategy="no",
    use_cpu=True,
)
model = transformers.BertForSequenceClassification(config)
transformers.Trainer(model, options, train_dataset=samples, eval_dataset=samples).train()
