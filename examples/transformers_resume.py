"""Tune a Hugging Face Trainer, with pruning. Stop it, and run it again to resume.

python examples/transformers_resume.py
"""

import torch
import transformers
from sklearn.datasets import load_digits

import optuna_mn
from optuna_mn.transformers import PruningCallback, latest_checkpoint

digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16).float()
samples = [
    {"pixel_values": x, "labels": int(y)} for x, y in zip(images, digits.target, strict=True)
]
train, validation = samples[:1500], samples[1500:]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def objective(trial, comm):
    config = transformers.ViTConfig(
        image_size=8,
        patch_size=4,
        num_channels=1,
        num_labels=10,
        hidden_size=trial.suggest_categorical("width", [32, 64]),
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    arguments = transformers.TrainingArguments(
        output_dir=trial.checkpoint_dir,
        learning_rate=trial.suggest_float("lr", 1e-3, 1e-2, log=True),
        num_train_epochs=5,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=128,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.ViTForImageClassification(config),
        arguments,
        train_dataset=train,
        eval_dataset=validation,
        compute_metrics=accuracy,
        callbacks=[PruningCallback(trial, "eval_accuracy")],
    )
    checkpoint = latest_checkpoint(trial.checkpoint_dir)
    if checkpoint:
        print(f"Rank {trial.rank} resumes from {checkpoint.name}", flush=True)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.evaluate()["eval_accuracy"]


study = optuna_mn.create_study(
    study_name="transformers-resume",
    storage="sqlite:///resume.db",
    direction="maximize",
    load_if_exists=True,
    comm=optuna_mn.Cluster("torch", ranks=2),
    checkpoint_dir="checkpoints",
)
study.optimize(objective, total_trials=4, catch=torch.OutOfMemoryError)
print(f"Best accuracy {study.best_value:.4f} with {study.best_params}")
