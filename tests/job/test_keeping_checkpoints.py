"""`keep_checkpoints` and `checkpoint_dir_of`."""

import contextlib
import random
import shutil
import sys
import threading

import optuna
import pytest
from harness import processes
from harness.searching import PlainSearch, extended, journal, logged, open_study
from optuna.trial import TrialState

from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed, Pruned
from optuna_mn._search.checkpoints import deletion
from optuna_mn._search.checkpoints.retention import Keep
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._storage.rescue import Rescue
from optuna_mn._storage.retries import Retry

FOLDER = "optuna_mn:checkpoint"
POOLS = []
LOST = Failed(Failure.of(KeyboardInterrupt(), 0))
FAILED = Failed(Failure.of(MemoryError(), 0, catch=(MemoryError,)))


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def job(study, root, count, **options):
    store = TrialStore(study, root, keep=Keep(count), **options)
    with store.optimizing():
        yield PlainSearch(store, None, (), 0)


def begin(search):
    running = search.start()
    running.spec.checkpoint_dir.mkdir(parents=True, exist_ok=True)
    (running.spec.checkpoint_dir / "weights").touch()
    return running


def end(search, running, outcome):
    search.call_back(search.finish(running, outcome))


def run(search, *outcomes):
    for outcome in outcomes:
        end(search, begin(search), outcome)


def left(root):
    return sorted(int(path.name.removeprefix("trial-")) for path in root.glob("*/trial-*"))


def wait_for_deletions():
    """A deleter takes its folders in order, so this comes after them."""
    for pool in list(POOLS):
        with contextlib.suppress(RuntimeError):
            pool.submit(lambda: None).result()


@pytest.fixture(autouse=True)
def note_pools(monkeypatch):
    make = deletion._new_pool
    monkeypatch.setattr(deletion, "_new_pool", lambda: POOLS.append(make()) or POOLS[-1])
    yield
    POOLS.clear()


def best_folders(trials, count, directions):
    """Worked out from the whole study, with Optuna's own Pareto front."""
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    feasible = [trial for trial in complete if trial.constraints["c"] <= 0]
    if len(directions) == 1:
        sign = 1 if directions == ["minimize"] else -1
        ranked = sorted(complete, key=lambda t: (t not in feasible, sign * t.value, t.number))
        return {trial.system_attrs[FOLDER] for trial in ranked[:count]}
    plain = optuna.create_study(directions=directions)
    for trial in feasible or complete:
        plain.add_trial(optuna.create_trial(values=trial.values, user_attrs=trial.system_attrs))
    return {trial.user_attrs[FOLDER] for trial in plain.best_trials}


@pytest.mark.parametrize("seed", [0, 2, *extended(1, *range(3, 8))])
def test_two_jobs_with_random_outcomes_interruptions_and_retries(tmp_path, seed):
    rng, root, url = random.Random(seed), tmp_path / "saved", f"sqlite:///{tmp_path}/study.db"
    directions = [["minimize"], ["maximize"], ["minimize", "maximize"]][seed % 3]
    count = rng.randint(1, 3)
    studies = [open_study(url, max_retries=1, directions=directions) for _ in range(2)]
    onlooker = open_study(url, directions=directions)
    stacks, running = [contextlib.ExitStack(), contextlib.ExitStack()], [[], []]
    searches = [
        s.enter_context(job(study, root, count)) for s, study in zip(stacks, studies, strict=True)
    ]

    def finish(which, outcome=None):
        trial = running[which].pop(rng.randrange(len(running[which])))
        trial.trial.set_constraint("c", rng.choice([-1, -1, 1]))
        result = Completed([rng.randint(0, 9) for _ in directions])
        end(searches[which], trial, outcome or rng.choice([result] * 3 + [Pruned(), FAILED, LOST]))

    def check():
        wait_for_deletions()
        trials = onlooker.get_trials(deepcopy=False)
        waiting = {t.system_attrs[FOLDER] for t in trials if t.state == TrialState.WAITING}
        in_use = [trial.spec.checkpoint_dir for each in running for trial in each]
        needed = [root / name for name in best_folders(trials, count, directions) | waiting]
        assert [f for f in in_use + needed if not (f / "weights").exists()] == []
        return trials

    with stacks[0], stacks[1]:
        for _ in range(50):
            which, dice = rng.randrange(2), rng.random()
            if dice < 0.06:
                while running[which]:
                    finish(which, LOST)
                stacks[which].close()
                searches[which] = stacks[which].enter_context(job(studies[which], root, count))
            elif running[which] and (dice < 0.5 or len(running[which]) == 2):
                finish(which)
            else:
                running[which].append(begin(searches[which]))
            check()
        while any(running) or any(t.state == TrialState.WAITING for t in check()):
            which = rng.randrange(2)
            if running[which]:
                finish(which)
            if not any(running) and onlooker.get_trials(False, [TrialState.WAITING]):
                running[which].append(begin(searches[which]))

    trials = check()
    assert any("retry_history" in trial.system_attrs for trial in trials)
    on_disk = {str(path.relative_to(root)) for path in root.glob("*/*")}
    assert on_disk == best_folders(trials, count, directions)


@pytest.mark.parametrize("better", ["added", "copied", "unused"])
def test_a_better_trial_that_has_no_folder_displaces_none(tmp_path, better):
    study = optuna.create_study()
    with job(study, tmp_path, 1) as search:
        run(search, Completed(3), Completed(2))
        if better == "unused":
            end(search, search.start(), Completed(0))
        else:
            attrs = {FOLDER: "elsewhere/trial-7"} if better == "copied" else {}
            study.add_trial(optuna.create_trial(value=0, system_attrs=attrs))
        run(search, Completed(4))

    assert (study.best_value, left(tmp_path)) == (0, [1])


def test_the_next_best_is_kept_once_the_best_folder_has_been_taken_away(tmp_path):
    with job(optuna.create_study(), tmp_path, 1) as search:
        run(search, Completed(1))
        shutil.rmtree(*tmp_path.glob("*/trial-0"))
        run(search, Completed(3), Completed(2), Completed(4))

    assert left(tmp_path) == [2]


def test_a_lost_trials_folder_waits_for_a_retry_that_is_not_queued_yet(tmp_path):
    study = optuna.create_study()
    with job(study, tmp_path, 1) as search:
        run(search, LOST, Completed(1), Completed(2))
    assert left(tmp_path) == [0, 1]

    with job(study, tmp_path, 1, retry=Retry(0)):
        pass
    assert left(tmp_path) == [1]


def test_a_folder_waits_for_a_result_that_is_saved_in_a_file(tmp_path):
    study = open_study(f"sqlite:///{tmp_path}/study.db", max_retries=0)
    with job(study, tmp_path, 1) as search:
        cut_off = begin(search)
        result = optuna.create_trial(value=0.0)
        result.number, result.datetime_start = 0, cut_off.spec.datetime_start
        result.system_attrs = cut_off.spec.facts["system_attrs"]
        Rescue("test", tmp_path).save(result)
        end(search, cut_off, LOST)
        run(search, Completed(1))
    assert left(tmp_path) == [0, 1]

    with job(study, tmp_path, 1):
        pass
    assert (study.best_value, left(tmp_path)) == (0, [0])


def test_jobs_that_each_drew_a_token_clear_both_folders(tmp_path):
    url = f"sqlite:///{tmp_path}/study.db"
    first, second = open_study(url), open_study(url)
    with job(first, tmp_path, 1) as search:
        run(search, Completed(2))
    first._storage.set_study_system_attr(first._study_id, "optuna_mn:id", "the other job's")
    with job(second, tmp_path, 1) as search:
        run(search, Completed(1))

    assert (len(list(tmp_path.glob("test-*"))), left(tmp_path)) == (2, [1])


@pytest.mark.parametrize("kind", ["sqlite", "journal", "memory", "of an earlier release"])
def test_a_study_and_its_copy_leave_each_others_new_folders_alone(tmp_path, kind):
    def storage(name):
        if kind == "memory":
            return optuna.storages.InMemoryStorage()
        return journal(tmp_path / name) if kind == "journal" else f"sqlite:///{tmp_path}/{name}"

    root, here, there = tmp_path / "saved", storage("here"), storage("there")
    original = open_study(here)
    if kind == "of an earlier release":
        original._storage.set_study_system_attr(original._study_id, "optuna_mn:id", "token")
        original.add_trial(optuna.create_trial(value=9))
    else:
        with job(original, root, 1) as search:
            run(search, Completed(9))
    optuna.copy_study(from_study_name="test", from_storage=here, to_storage=there)

    for place, values in [(here, (1, 5)), (there, (5, 2)), (here, (6,)), (there, (6,))]:
        with job(open_study(place), root, 1) as search:
            run(search, *map(Completed, values))

    studies = [open_study(here), open_study(there)]
    assert [(root / s.best_trial.system_attrs[FOLDER]).is_dir() for s in studies] == [True] * 2
    assert left(root) == [1, 2]
    ours, theirs = ({t.system_attrs[FOLDER].split("/")[0] for t in s.trials[1:]} for s in studies)
    assert (len(ours), len(theirs), len(ours | theirs)) == (1, 1, 2)


def test_deleting_follows_no_link_and_no_attribute_out_of_the_studys_folder(tmp_path):
    root, outside, study = tmp_path / "saved", tmp_path / "outside", optuna.create_study()
    precious = [outside / "trial-0", root / "another-study" / "trial-0"]
    with job(study, root, 1) as search:
        holds_link, is_link = begin(search), begin(search)
        own = holds_link.spec.checkpoint_dir.parent
        precious += [own / "rerun-0", own / "trial-99"]
        for folder in precious:
            folder.mkdir(parents=True)
            (folder / "data").touch()
        (holds_link.spec.checkpoint_dir / "link").symlink_to(outside)
        shutil.rmtree(is_link.spec.checkpoint_dir)
        is_link.spec.checkpoint_dir.symlink_to(precious[0])
        names = ["../outside/trial-0", str(precious[0]), "another-study/trial-0", "", ".", 7]
        for name in [*names, own.name, f"{own.name}/rerun-0", f"{own.name}/../../outside/trial-0"]:
            study.add_trial(optuna.create_trial(value=9, system_attrs={FOLDER: name}))
        end(search, holds_link, Completed(5))
        end(search, is_link, Completed(6))
        run(search, Completed(1))

    assert sorted(path.name for path in own.iterdir()) == ["rerun-0", "trial-11", "trial-99"]
    assert all((folder / "data").exists() for folder in precious)


def test_a_study_folder_that_is_a_link_is_not_followed(tmp_path):
    root = tmp_path / "saved"
    with logged() as messages, job(optuna.create_study(), root, 1) as search:
        run(search, Completed(1))
        [own] = root.iterdir()
        own.symlink_to(own.rename(tmp_path / "elsewhere"))
        run(search, Completed(0))

    assert left(root) == [0, 1]
    assert sum("is a symbolic link" in message for message in messages) == 1


def test_a_folder_that_cannot_be_deleted_gives_one_warning_and_costs_no_trial(tmp_path):
    study = optuna.create_study()
    with logged() as messages, job(study, tmp_path, 1) as search:
        running = begin(search)
        # Permissions do not stop root, but no user can empty a file.
        shutil.rmtree(running.spec.checkpoint_dir)
        running.spec.checkpoint_dir.touch()
        end(search, running, Completed(9))
        for value in (3, 2, 1):
            run(search, Completed(value))
            wait_for_deletions()

    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE] * 4
    assert left(tmp_path) == [0, 3]
    assert sum("trial-0 is not deleted" in message for message in messages) == 1


def test_a_slow_deletion_holds_up_no_trial(tmp_path, monkeypatch):
    may_delete, delete = threading.Event(), shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda *a, **k: may_delete.wait(60) and delete(*a, **k))
    with job(optuna.create_study(), tmp_path, 1) as search:
        run(search, Completed(3), Completed(2), Completed(1))
        before = left(tmp_path)
        may_delete.set()

    assert (before, left(tmp_path)) == ([0, 1, 2], [2])


@pytest.mark.parametrize("size", [2, 1])
def test_the_best_folders_are_kept_and_found_on_every_rank(either_mode, size):
    def script(me):
        def objective(trial, comm):
            (trial.checkpoint_dir / f"rank-{comm.rank}").write_text(str(trial.number))
            return [3, 1, 4, 0, 5][trial.number]

        study = me.study(checkpoint_dir="saved", keep_checkpoints=2, ranks_per_trial=size)
        study.optimize(objective, 5)
        with pytest.raises(FileNotFoundError, match=r"trial 0, .* deleted"):
            study.checkpoint_dir_of(study.trials[0])
        best = study.checkpoint_dir_of(study.best_trial)
        return left(me.folder / "saved"), [path.read_text() for path in best.iterdir()]

    assert either_mode(script, 2).value == ([1, 3], ["3"] * size)


def test_a_callback_and_a_later_trial_find_a_folder(either_mode):
    def script(me):
        def objective(trial, comm):
            if trial.number:
                me.note(trial.study.checkpoint_dir_of(trial.study.best_trial).name)
            assert trial.checkpoint_dir.is_dir()
            return trial.number

        seen, study = [], me.study(checkpoint_dir="saved", keep_checkpoints=1)
        study.optimize(
            objective, 2, callbacks=[lambda _, t: seen.append(study.checkpoint_dir_of(t))]
        )
        return [folder.name for folder in seen]

    job = either_mode(script, 2)

    assert job.values[0] == ["trial-0", "trial-1"]
    assert job.notes == [["trial-0"]] * 2


def test_ask_and_tell_keep_the_best_too(mpich):
    def script(me):
        study = me.study(checkpoint_dir="saved", keep_checkpoints=1)
        for value in [2, 1, 3] * (me.rank == 0):
            study.tell(study.ask(), value)
        if me.rank == 0:
            processes.wait_until(lambda: left(me.folder / "saved") == [1])
        me.comm.barrier()
        return left(me.folder / "saved")

    assert mpich(script, 2).value == [1]


def test_bad_input_is_refused_on_every_rank(either_mode):
    def script(me):
        for count, kind in [(0, ValueError), (-1, ValueError), (1.5, TypeError), (True, TypeError)]:
            with pytest.raises(kind, match="`keep_checkpoints` must be a whole number, 1 or more"):
                me.study(checkpoint_dir="saved", keep_checkpoints=count)
        with pytest.raises(ValueError, match="needs `checkpoint_dir`"):
            me.study(keep_checkpoints=1)
        study = me.study(checkpoint_dir="saved")
        study.add_trial(trial := optuna.create_trial(value=0))
        with pytest.raises(ValueError, match="Trial 0 has no checkpoint folder"):
            study.checkpoint_dir_of(study.best_trial)
        with pytest.raises(TypeError, match="not int"):
            study.checkpoint_dir_of(0)
        other = optuna.create_study()
        other.add_trial(optuna.create_trial(value=trial.value))
        with pytest.raises(ValueError, match="another study's"):
            study.checkpoint_dir_of(other.best_trial)
        study = me.study(load_if_exists=True)
        with pytest.raises(ValueError, match="opened without `checkpoint_dir`"):
            study.checkpoint_dir_of(study.best_trial)
        return len(study.trials)

    assert either_mode(script, 2).value == 1


@pytest.mark.extended
def test_the_command_line_keeps_the_best_folders(tmp_path):
    line = [sys.executable, "-m", "optuna_mn", "run", "--minimize", "loss", "--trials", 4]
    line += ["--ranks", 2, "--sampler", "grid", "--keep-checkpoints", 2, "--"]
    program = ["sh", "-c", 'echo "$0" > "$1/x"; echo "loss=$0"', "{x~choice(1,2,3,4)}"]

    refused = processes.run([*line, *program], tmp_path)
    code, output = processes.run([*line, *program, "{checkpoint_dir}"], tmp_path)

    assert refused[0] != 0
    assert "the command is given none" in refused[1]
    assert code == 0, output
    assert sorted(path.read_text() for path in tmp_path.glob("*/*/trial-*/x")) == ["1\n", "2\n"]
