"""Every example, and every complete sample in the docs, is run."""

import functools
import os
import re
import runpy
import signal
from unittest import mock

import optuna
import pytest
from harness import docs, processes
from harness.commands import rank_log
from harness.examples import seed_resuming_study
from harness.jobs import states, stored_trials
from harness.postgres import PASSWORD, with_driver
from harness.processes import ROOT, wait_until

EXAMPLES = ROOT / "examples"


def command(path, *arguments):
    """Launched as the file's own first lines say."""
    head = path.read_text()[:400]
    if found := re.search(r"torchrun --standalone --nproc-per-node (\d)", head):
        return processes.command("torchrun", found[1], path, *arguments)
    if re.search(rf"(: |^)python \S*{path.name}", head, re.MULTILINE):
        return processes.command("alone", 1, path, *arguments)
    ranks = re.search(r"mpiexec -n (\d) python -m mpi4py", head)[1]
    return processes.command("mpich", ranks, "-m", "mpi4py", path, *arguments)


def best(output):
    """The figure that the script printed, not an early one from its progress bar."""
    return float(re.search(r"^Best(?! trial:).*?(\d+\.\d+)", output, re.MULTILINE)[1])


GOOD_ENOUGH = {
    "quickstart.py": lambda loss: loss < 1,
    "chainer_bleu.py": lambda bleu: bleu > 50,
    "postgresql_groups.py": lambda loss: loss < 100,
    "torch_segmentation.py": lambda dice: dice > 0.5,
    "lightning_digits.py": lambda auc: auc > 0.95,
}
RESUMING = ["chainer_resume.py", "torch_resume.py"]


def slow_if_it_trains(names):
    frameworks, extended = ("chainer", "torch", "lightning"), [pytest.mark.extended]
    return [
        pytest.param(name, marks=extended if name.startswith(frameworks) else []) for name in names
    ]


def test_no_example_is_left_out():
    tested = {
        "cluster_digits.py",
        "cluster_growth.py",
        "jax_cluster.py",
        "torch_fsdp.py",
        "transformers_resume.py",
        *GOOD_ENOUGH,
        *RESUMING,
        "search_then_train.py",
        "chainermn_digits.py",
    }

    assert {path.name for path in EXAMPLES.glob("*.py")} == tested


@pytest.mark.parametrize("name", slow_if_it_trains(GOOD_ENOUGH))
def test_example(name, tmp_path, request):
    env = {"STORAGE": request.getfixturevalue("database")} if "postgresql" in name else {}

    code, output = processes.run(command(EXAMPLES / name), tmp_path, env=env)

    assert code == 0, output
    assert GOOD_ENOUGH[name](best(output))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "arguments", "is_good"),
    [
        ("cluster_digits.py", ["--trials=2", "--ranks=2"], lambda accuracy: accuracy > 0.05),
        ("cluster_growth.py", ["--trials=4", "--epochs=9"], lambda loss: loss < 2.4),
    ],
)
def test_an_example_on_a_cluster(name, arguments, is_good, tmp_path):
    code, output = processes.run(
        processes.command("alone", 1, EXAMPLES / name, *arguments), tmp_path
    )

    assert code == 0, output
    assert is_good(best(output))


@pytest.mark.extended
def test_the_example_that_ends_with_a_model(tmp_path):
    code, output = processes.run(command(EXAMPLES / "search_then_train.py"), tmp_path)

    assert code == 0, output
    assert best(output) > 0.8
    assert f"{best(output):.4f} loaded" in output
    ranked = sorted(stored_trials(f"sqlite:///{tmp_path}/digits.db"), key=lambda t: -t.value)
    kept = {path.parent.name for path in tmp_path.glob("checkpoints/*/*/model.pt")}
    assert (len(ranked), kept) == (8, {f"trial-{trial.number}" for trial in ranked[:3]})


@pytest.mark.extended
def test_the_hydra_project_keeps_each_trials_curves_and_the_best_checkpoint(tmp_path):
    tune = EXAMPLES / "hydra_lightning" / "tune.py"

    code, output = processes.run(command(tune, "trials=4", "trainer.max_epochs=4"), tmp_path)

    assert code == 0, output
    assert best(output) > 0.5
    assert len(list(tmp_path.glob("checkpoints/*/trial-*/last.ckpt"))) == 1
    trials = stored_trials(f"sqlite:///{tmp_path}/hydra.db")
    assert len(trials) == len(list(tmp_path.glob("logs/digits/*"))) == 4
    for trial in trials:
        reported = list(trial.intermediate_values.values())
        drawn = curve(tmp_path / f"logs/digits/version_{trial.number}", "accuracy")
        assert drawn[: len(reported)] == pytest.approx(reported)
        assert f"'bottleneck': {trial.params['width'] // 2}," in rank_log(tmp_path, trial.number)


def curve(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@pytest.mark.extended
def test_the_snippets_keep_their_curves_when_checkpoints_are_deleted(torchrun):
    for_lightning = docs.snippet("pytorch.md", "trainer = lightning.Trainer(")
    for_transformers = docs.snippet("pytorch.md", "TrainingArguments(").partition("\ncluster = ")[0]

    def script(me):
        import lightning
        import torch
        import transformers
        from harness.lightning_training import Module
        from harness.transformers_training import samples, trainer_for

        class WithAuc(Module):
            def validation_step(self, batch):
                self.log("auc", self.score)

        def with_lightning(trial, comm):
            exec(for_lightning, names := {"lightning": lightning, "trial": trial})
            data = torch.utils.data.DataLoader(range(2))
            names["trainer"].fit(WithAuc(float(trial.number)), data, data)
            return trial.number

        names = {
            "os": os,
            "TrainingArguments": functools.partial(transformers.TrainingArguments, use_cpu=True),
            "Trainer": lambda model, arguments, _, **rest: transformers.Trainer(
                model, arguments, train_dataset=samples(4), eval_dataset=samples(4), **rest
            ),
            "make_model": lambda: trainer_for("unused", 1).model,
        }
        exec(for_transformers, names)
        with mock.patch.dict(os.environ):
            for name, objective in [("one", with_lightning), ("two", names["objective"])]:
                options = {"ranks_per_trial": 1, "checkpoint_dir": name, "keep_checkpoints": 1}
                me.study(study_name=name, storage=me.url, **options).optimize(objective, 2)

    job = torchrun(script, 2)

    assert job.values == [None, None]
    for name, checkpoint in [("one", "last.ckpt"), ("two", "checkpoint-3")]:
        assert len(list(job.folder.glob(f"{name}/*/trial-*/{checkpoint}"))) == 1
    for number in (0, 1):
        assert curve(job.folder / f"logs/one/version_{number}", "auc") == [number] * 10
        assert len(curve(job.folder / f"logs/trial-{number}", "eval/loss")) >= 3


@pytest.mark.extended
def test_the_demo_prunes_and_a_second_run_continues_the_study(tmp_path, database):
    demo = command(EXAMPLES / "chainermn_digits.py", "--storage", database, "--trials")

    first = processes.run([*demo, 6], tmp_path)
    # The demo's sampler has no seed, so a good and a hopeless trial are not left to chance.
    storage = optuna.storages.RDBStorage(with_driver(database))
    study = optuna.load_study(study_name="digits", storage=storage)
    study.enqueue_trial({"layers": 1, "width_0": 128, "lr": 0.1})
    study.enqueue_trial({"layers": 3, "lr": 1e-3} | {f"width_{i}": 16 for i in range(3)})
    storage.engine.dispose()
    code, output = processes.run([*demo, 2], tmp_path)

    assert (first[0], code) == (0, 0), first[1] + output
    assert "6/6" in first[1]
    assert best(output) >= 0.95
    assert "optuna-dashboard postgresql+psycopg2://tester:***@" in output
    assert PASSWORD not in first[1] + output
    stored = states(stored_trials(database))
    assert (len(stored), set(stored)) == (8, {"COMPLETE", "PRUNED"})


@pytest.mark.extended
@pytest.mark.parametrize("name", RESUMING)
def test_a_stopped_example_resumes_from_its_checkpoint(name, tmp_path):
    has_a_checkpoint = seed_resuming_study(tmp_path, name.removesuffix("_resume.py"))
    with processes.Launched(command(EXAMPLES / name), tmp_path) as first:
        wait_until(has_a_checkpoint)
        first.process.send_signal(signal.SIGTERM)
        assert first.wait() != 0

    code, output = processes.run(command(EXAMPLES / name), tmp_path)

    assert code == 0, output
    [epoch] = set(re.findall(r"Rank [01] resumes at epoch (\d+\.?\d*)", output))
    assert output.count("resumes at") == 2
    assert 0 < float(epoch) <= 25
    trials = stored_trials(f"sqlite:///{tmp_path}/resume.db")
    assert sorted(states(trials)) == ["COMPLETE"] * 5 + ["FAIL"]


@pytest.mark.extended
@pytest.mark.parametrize("name", ["jax_cluster.py", "torch_fsdp.py"])
def test_a_sharded_example(name, tmp_path):
    code, output = processes.run(command(EXAMPLES / name), tmp_path)

    assert code == 0, output
    assert best(output) > 0.7


@pytest.mark.extended
def test_the_stopped_transformers_example_resumes(tmp_path):
    line = command(EXAMPLES / "transformers_resume.py")
    with processes.Launched(line, tmp_path) as first:
        wait_until(lambda: list(tmp_path.glob("checkpoints/*/trial-0/*/trainer_state.json")))
        first.process.send_signal(signal.SIGTERM)
        assert first.wait() != 0

    code, output = processes.run(line, tmp_path)

    assert code == 0, output
    for rank in (0, 1):
        assert f"Rank {rank} resumes from checkpoint-" in rank_log(tmp_path, 1, rank)
    assert best(output) > 0.4
    stored = states(stored_trials(f"sqlite:///{tmp_path}/resume.db"))
    assert (stored[:2], len(stored)) == (["FAIL", "COMPLETE"], 5)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.extended
def test_dice_and_auc_equal_one_processs_with_batch_normalisation(torchrun, ranks):
    def script(me):
        import torch
        from sklearn.metrics import roc_auc_score

        example = runpy.run_path(f"{EXAMPLES}/torch_segmentation.py")
        torch.manual_seed(0)
        model = example["network"](4)
        model(example["train"][: 8 + me.rank][0] + me.rank)  # each rank's statistics now differ
        dice = example["evaluate"](model, me.comm, "cpu")
        images, masks = example["validation"][:]
        whole_dice = example["dice"](model(images) > 0, masks).mean().item()

        def objective(trial, comm):
            module = example["Classifier"](16, 1e-3, comm)
            auc = example["fit"](trial, module, epochs=1)
            images, labels, _ = example["validation"][:]
            scores = module.network.eval()(images).softmax(1).detach()
            me.note((auc, roc_auc_score(labels, scores, multi_class="ovr")))
            return auc

        example = runpy.run_path(f"{EXAMPLES}/lightning_digits.py")
        me.study().optimize(objective, 1)
        return dice, whole_dice

    job = torchrun(script, ranks)

    assert 0 < job.value[0] == pytest.approx(job.value[1], abs=1e-12)
    assert job.notes == [job.notes[0]] * ranks
    [(auc, whole_auc)] = job.notes[0]
    assert auc == pytest.approx(whole_auc, abs=1e-12)


SAMPLES = {
    f"{docs.name_of(page)}:{name}": text
    for page in docs.PAGES
    for name, text in docs.scripts(page).items()
    # It has a test of its own.
    if page.name != "walkthrough.md"
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.extended] * ("import torch" in text))
        for name, text in SAMPLES.items()
    ],
)
def test_sample_in_the_docs(name, tmp_path):
    path = tmp_path / name.partition(":")[2]
    path.write_text(SAMPLES[name])
    for line in re.findall(r"(?m)^# +optuna (create-study .*)", SAMPLES[name]):
        code, output = processes.run([processes.BIN / "optuna", *line.split()], tmp_path)
        assert code == 0, output

    code, output = processes.run(command(path), tmp_path)

    assert code == 0, output
    assert "finished with value" in output
