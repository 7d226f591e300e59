"""Trials of different sizes, trials that grow, and the record of where they ran."""

import os
import re
import signal
import sys
import time

import optuna
import pytest
from harness import processes
from harness.commands import CLI, trials_in
from harness.growing import epochs, growing, sizes
from harness.searching import open_study

import optuna_mn
from optuna_mn import _cli
from optuna_mn._search.usage import placements


def test_each_trial_has_the_size_that_its_function_suggests(mpi_cluster):
    def script(me):
        def size(trial):
            if trial.number == 3:
                raise optuna.TrialPruned
            return trial.suggest_categorical("ranks", [1, 2, 3, 4])

        study = me.study(ranks_per_trial=size)
        for ranks in (1, 3, 4, 1, 2, 1):
            study.enqueue_trial({"ranks": ranks})
        study.optimize(lambda trial, comm: 10 * trial.params["ranks"] + me.sum(1, comm), 6)

    job = mpi_cluster(script, 3)

    assert job.value is None
    assert job.states == ["COMPLETE", "COMPLETE", "FAIL", "PRUNED", "COMPLETE", "COMPLETE"]
    assert [trial.value for trial in job.trials] == [11, 33, None, None, 22, 11]
    assert [sizes(trial) for trial in job.trials] == [[1], [3], [], [], [2], [1]]
    assert "`ranks_per_trial` can be 1, 2, 3" in job.failure(2)["message"]
    figure = optuna_mn.plot_allocation(open_study(f"sqlite:///{job.folder}/study.db"))
    [share] = re.findall(r"3 slot\(s\) spent (\d+%) of", job.output)
    assert figure.layout.title.text == f"test: {share} in trials"
    assert "Starting workers" in [trace.name for trace in figure.data]


@pytest.mark.parametrize(
    ("size", "error"),
    [
        (lambda trial: "two", "must return a whole number of ranks, 1 or more; got 'two'"),
        pytest.param(lambda trial: {}["key"], "'key'", marks=pytest.mark.extended),
    ],
)
def test_a_size_function_that_fails_ends_the_search(mpi_cluster, size, error):
    job = mpi_cluster(lambda me: me.study(ranks_per_trial=size).optimize(lambda t, c: 0, 5), 2)

    assert error in job.error.message
    assert job.states == ["FAIL"]


@pytest.mark.parametrize("arguments", [{"ranks_per_trial": lambda trial: 1}, {"grow_to": 2}])
def test_sizes_and_growth_in_a_job_say_that_they_need_a_cluster(mpich, arguments):
    assert "needs a `Cluster`" in mpich(lambda me: me.study(**arguments)).error.message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grow_to": 1, "checkpoint_dir": "."}, "grow_to=1 is below the 2 rank"),
        ({"grow_to": 4}, "needs `checkpoint_dir`"),
        ({"grow_to": "4"}, "`grow_to` must be a whole number"),
    ],
)
def test_growth_that_cannot_work_is_refused(tmp_path, arguments, message):
    cluster = optuna_mn.Cluster("torch", ranks=4, log_dir=tmp_path)

    with pytest.raises((ValueError, TypeError), match=message):
        optuna_mn.create_study(comm=cluster, ranks_per_trial=2, **arguments)


def test_a_trial_grows_and_stays_the_same_trial(mpi_cluster):
    job = mpi_cluster(lambda me: growing(me, lambda trial, comm: epochs(me, trial, comm)), 5)

    assert job.value is None
    [trial] = job.trials
    assert (trial.state.name, trial.user_attrs, sizes(trial)) == ("COMPLETE", {}, [1, 4])
    assert trial.intermediate_values == {epoch: epoch for epoch in range(5)}
    assert [epoch for _, epoch, _ in job.notes[0]] == list(range(5))
    assert job.notes[0][-1] == job.notes[3][-1] == (0, 4, 4)
    assert "Trial 0 grows from 1 to 4 ranks" in job.output


def test_a_grown_trial_is_judged_on_its_whole_curve(mpi_cluster):
    def script(me):
        rival = optuna.create_trial(value=0, intermediate_values=dict(enumerate([0, 9, 0, 0, 0])))
        me.study().add_trial(rival)

        def objective(trial, comm):
            latest = trial.checkpoint_dir / "epoch"
            for epoch in range(int(latest.read_text()) if latest.exists() else 0, 9):
                me.sum(1, comm)
                if me.rank == 0:
                    latest.write_text(str(epoch + 1))
                trial.report(1, epoch)
                me.note((epoch, is_pruned := trial.should_prune()))
                if is_pruned:
                    raise optuna.TrialPruned
                time.sleep(0.15)
            return 0

        options = {"pruner": optuna_mn.HalvingPruner(), "load_if_exists": True}
        growing(me, objective, study_options=options, total_trials=2)

    job = mpi_cluster(script, 2)

    assert (job.value, job.states) == (None, ["COMPLETE", "PRUNED"])
    assert (sizes(job.trials[1]), len(job.trials[1].intermediate_values)) == ([1, 2], 4)
    assert [notes[-1] for notes in job.notes] == [(3, True)] * 2


@pytest.mark.extended
def test_a_grown_trial_has_one_trial_timeout(mpi_cluster):
    def script(me):
        def objective(trial, comm):
            time.sleep(1.5)
            return epochs(me, trial, comm)

        growing(me, objective, n_trials=1, trial_timeout=3)

    job = mpi_cluster(script, 2)

    assert (job.failure(0)["type"], sizes(job.trials[0])) == ("TrialTimeoutError", [1, 2])


@pytest.mark.extended
@pytest.mark.parametrize("fault", ["crash on the way out", "crash on arrival", "signal"])
def test_a_fault_during_growth_costs_no_more_than_at_another_time(cluster, fault):
    def script(me):
        driver = os.getpid()

        def objective(trial, comm):
            size = me.sum(1, comm)
            if (trial.number, size, fault) == (0, 2, "crash on arrival"):
                os._exit(1)
            try:
                return epochs(me, trial, comm)
            finally:
                if (trial.number, size, fault) == (0, 1, "crash on the way out"):
                    os._exit(1)
                if fault == "signal":
                    os.kill(driver, signal.SIGTERM)

        growing(me, objective)

    job = cluster(script, 2)

    if fault == "signal":
        assert (job.error.type, job.states) == ("SystemExit", ["FAIL", "WAITING"])
    else:
        assert (job.value, job.states) == (None, ["FAIL", "COMPLETE"])
        assert [epoch for _, epoch, _ in job.notes[0]] == list(range(5))


def with_lightning(trial, comm):
    import lightning
    import torch

    from optuna_mn.lightning import PruningCallback, trainer_kwargs

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, batch):
            return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

        def on_train_epoch_end(self):
            time.sleep(0.15)

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    torch.manual_seed(0)
    data = torch.randn(32, 3)
    loader = torch.utils.data.DataLoader(data[comm.rank() :: comm.size()], 8 // comm.size())
    saver = lightning.pytorch.callbacks.ModelCheckpoint(save_last=True)
    trainer = lightning.Trainer(
        **trainer_kwargs(trial),
        max_epochs=6,
        callbacks=[PruningCallback(trial, "loss"), saver],
        use_distributed_sampler=False,
    )
    trainer.fit(Model(), loader, loader, ckpt_path="last")
    return trainer.callback_metrics["loss"]


def with_ddp(trial, comm):
    """The example's objective, with its rate fixed."""
    source = (processes.ROOT / "examples/cluster_growth.py").read_text().partition("\nstudy = ")[0]
    script, sys.argv = {"__name__": "example"}, ["example", "--epochs=8"]
    exec(source.replace("1e-5, 0.1", "1e-3, 1e-3"), script)
    return script["objective"](trial, comm)


@pytest.mark.extended
@pytest.mark.parametrize("objective", [with_ddp, with_lightning])
def test_a_grown_trial_reaches_the_loss_of_one_that_never_grew(launcher, objective):
    def script(me):
        growing(me, objective)
        plain = me.study(storage=None, comm=me.cluster(ranks=1), checkpoint_dir="checkpoints")
        plain.optimize(objective, 1)
        return plain.trials[0].intermediate_values

    job = launcher("cluster-torch")(script, 2)

    [grown] = job.trials
    assert sizes(grown) == [1, 2]
    assert grown.intermediate_values == pytest.approx(job.value, rel=1e-4)
    assert grown.value == pytest.approx(job.value[max(job.value)], rel=1e-4)
    assert grown.value < 0.8 * job.value[0]


def test_a_job_records_its_groups_slots(mpich):
    def script(me):
        def objective(trial, comm):
            (me.folder / str(trial.number)).touch()
            me.wait_for("1")
            return time.sleep(0.3) or 0

        me.study(ranks_per_trial=2).optimize(objective, 2)

    job = mpich(script, 4)

    stretches = [each for trial in job.trials for each in placements.stretches_of(trial, 0)]
    host = os.uname().nodename
    assert {each.slots for each in stretches} == {((host, n), (host, n + 1)) for n in (0, 2)}
    assert len({each.period for each in stretches}) == 1
    assert min(each.end - each.start for each in stretches) >= 0.3


def test_a_command_cannot_grow(tmp_path):
    cluster = optuna_mn.Cluster("torch", ranks=2, log_dir=tmp_path)
    study = optuna_mn.create_study(
        comm=cluster, ranks_per_trial=1, grow_to=2, checkpoint_dir=tmp_path
    )

    with pytest.raises(ValueError, match="A `Command` cannot grow"):
        study.optimize(optuna_mn.Command(lambda trial: ["true"], metric="loss"), 1)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (_cli.execute(words, ""), "".join(capsys.readouterr()))


def test_the_ranks_of_a_command_take_a_placeholder_and_status_reads_it_as_it_runs(tmp_path, cli):
    program = "touch running; until [ -e seen ]; do sleep 0.1; done; echo loss=$WORLD_SIZE.{ranks}"
    options = ["--ranks=3", "--ranks-per-trial", "{gpus~choice(2,3)}", "--sampler=grid"]
    options.append("--metric-rank=0")
    line = [*CLI, "run", *options, "--trials=2", "--minimize=loss", "--", "sh", "-c", program]

    with processes.Launched(line, tmp_path) as search:
        processes.wait_until((tmp_path / "running").exists)
        processes.wait_until(
            lambda: f'"hosts": {{"{os.uname().nodename}"' in cli("status", "--json")[1]
        )
        (tmp_path / "seen").touch()
        assert search.wait() == 0, search.output

    trials = trials_in(tmp_path)
    assert sorted((t.params["gpus"], t.value) for t in trials) == [(2, 2.2), (3, 3.3)]
    assert "--nproc-per-node 2 " in search.output


@pytest.mark.parametrize(
    "size", ["0", "two", "{n~uniform(1,2)}", "{n~choice(1,x)}", "1{n~int(1,2)}"]
)
def test_a_size_that_is_no_whole_number_is_refused(cli, size):
    code, output = cli(
        "run", "--ranks-per-trial", size, "--minimize=a", "--", "echo", "{x~int(1,2)}"
    )

    assert (code, "--ranks-per-trial needs whole numbers above 0" in output) == (2, True)
