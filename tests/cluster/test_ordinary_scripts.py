"""A script's objective sees on a `Cluster` what it sees when the script runs alone."""

import json
import logging
import os
import pickle
import sys
import threading

import pytest
from harness import processes
from harness.commands import rank_log, read_json, run_script, write

import optuna_mn
from optuna_mn._cluster.objective.settings import Settings

FLAGS = """
    import argparse, logging
    import torch

    parser = argparse.ArgumentParser()
    parser.add_argument("mode")
    parser.add_argument("--scale", type=int, default=1)
    AT_IMPORT = parser.parse_args().scale
    MADE_AT_IMPORT = torch.ones(1)

    torch.set_float32_matmul_precision("medium")
    logging.getLogger("flags").setLevel(logging.ERROR)
"""

ORDINARY = """
    import dataclasses, inspect, json, logging, multiprocessing, sys
    import flags, optuna_mn, optuna_mn.torch, torch

    logging.basicConfig(level=logging.INFO, format="{levelname} of {name}: {message}", style="{")
    logging.getLogger("flags").setLevel(logging.DEBUG)
    logging.getLogger("noisy").setLevel(logging.ERROR)
    log = logging.getLogger(__name__)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_default_dtype(torch.float64)

    @dataclasses.dataclass
    class Row:
        value: int
        dtype: str

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return Row(index * flags.AT_IMPORT, str(torch.ones(1).dtype))

    def objective(trial, comm):
        log.info("Training.")
        log.debug("Hidden.")
        logging.getLogger("flags").debug("Parsed.")
        logging.getLogger("noisy").warning("Hidden.")
        rows = list(torch.utils.data.DataLoader(Rows(), None, num_workers=1))
        cudnn = torch.backends.cudnn
        seen = {
            "scale": [flags.AT_IMPORT, flags.parser.parse_args().scale],
            "program": [sys.argv[0], sys.modules["__main__"].__file__],
            "source": inspect.getsource(Rows.__len__).split(),
            "matmul": [torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32],
            "cudnn": [cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic],
            "determinism": [
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ],
            "dtypes": [str(flags.MADE_AT_IMPORT.dtype), str(torch.ones(1).dtype)],
            "rows": [[type(row) is Row, row.value, row.dtype] for row in rows],
        }
        with open(f"{sys.argv[1]}-{comm.rank()}.json", "w") as file:
            json.dump(seen, file)
        return 0

    if __name__ == "__main__":
        on_a_cluster = sys.argv[1] == "cluster"
        comm = optuna_mn.Cluster("torch", ranks=2) if on_a_cluster else optuna_mn.torch.world()
        optuna_mn.create_study(comm=comm).optimize(objective, 1)
"""


@pytest.mark.extended
def test_one_script_sees_the_same_alone_in_a_job_and_on_a_cluster(tmp_path):
    write(tmp_path, "flags.py", FLAGS)

    logs = [
        run_script(tmp_path, ORDINARY, "alone", "--scale", "7"),
        run_script(tmp_path, ORDINARY, "job", "--scale", "7", launcher="torchrun", ranks=2),
    ]
    run_script(tmp_path, ORDINARY, "cluster", "--scale", "7")

    alone = read_json(tmp_path / "alone-0.json")
    assert alone["scale"] == [7, 7]
    assert (alone["matmul"], alone["cudnn"]) == (["high", True], [False, True, True])
    assert alone["dtypes"] == ["torch.float32", "torch.float64"]
    assert alone["rows"] == [[True, 0, "torch.float64"], [True, 7, "torch.float64"]]
    for name in ("job-0", "job-1", "cluster-0", "cluster-1"):
        assert read_json(tmp_path / f"{name}.json") == alone
    for log in [*logs, rank_log(tmp_path, rank=0), rank_log(tmp_path, rank=1)]:
        assert "INFO of __main__: Training.\n" in log
        assert "DEBUG of flags: Parsed.\n" in log
        assert "Hidden" not in log


@pytest.mark.extended
def test_every_way_to_set_tf32_reaches_a_worker(tmp_path):
    """Torch has old switches and new ones, and refuses to read some mixtures of them."""
    output = run_script(
        tmp_path,
        """
        import multiprocessing, torch
        from optuna_mn._cluster.objective.settings import Settings

        def after(change):
            exec(change, {"torch": torch, "b": torch.backends})
            return Settings.of_this_process()

        def applied(settings):
            settings.apply()
            return Settings.of_this_process()

        def in_a_new_process(function, argument):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(function, [argument])

        for change in [
            "b.cuda.matmul.allow_tf32 = True",
            "b.fp32_precision = 'tf32'",
            "b.fp32_precision = 'ieee'",
            "b.cuda.matmul.fp32_precision = 'tf32'",
            "b.cudnn.conv.fp32_precision = 'ieee'",
            "torch.set_float32_matmul_precision('medium')",
        ]:
            wanted = in_a_new_process(after, change)
            assert wanted.torch != Settings.of_this_process().torch
            print(in_a_new_process(applied, wanted).torch == wanted.torch)
        """,
    )

    assert output.split() == ["True"] * 6


def test_a_format_with_fields_of_the_drivers_own_still_logs(monkeypatch, capsys):
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(log_color)s%(levelname)s %(message)s"))
    monkeypatch.setattr(logging.root, "handlers", [handler])
    settings = pickle.loads(pickle.dumps(Settings.of_this_process()))
    logging.root.handlers.clear()

    settings.root_handler.add_to_root()
    logging.warning("The loss is high.")

    assert capsys.readouterr().err == "WARNING The loss is high.\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_children_that_are_not_forked_find_the_scripts_definitions(tmp_path, method):
    output = run_script(
        tmp_path,
        """
        import dataclasses, logging, multiprocessing, sys
        import optuna_mn

        print("The top level runs.", file=open("top", "a"))
        multiprocessing.set_start_method(sys.argv[1])
        log = logging.getLogger("own")
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        OFFSET = 10

        @dataclasses.dataclass
        class Row:
            value: int

        def shifted(row):
            return Row(row.value + OFFSET)

        class Reader(multiprocessing.Process):
            def run(self):
                with multiprocessing.Pool(1) as pool:
                    self._args[0].put(pool.map(shifted, [Row(1)]))

        def objective(trial, comm):
            queue = multiprocessing.Queue()
            reader = Reader(args=[queue])
            reader.start()
            reader.join()
            [row] = queue.get(timeout=5)
            log.info(f"{multiprocessing.get_start_method()} gave {row}, {type(row) is Row}")
            return row.value

        study = optuna_mn.create_study(comm=optuna_mn.Cluster("mpi", ranks=1))
        study.optimize(objective, 1)
        print("best", study.best_value)
        """,
        method,
    )

    assert "best 11.0" in output
    assert rank_log(tmp_path) == f"{method} gave Row(value=11), True\n"
    assert (tmp_path / "top").read_text() == "The top level runs.\n"


def test_each_rank_calls_setup_once_before_it_loads_the_objective(tmp_path):
    write(tmp_path, "model.py", "import os\nPATCHED = os.environ.get('PATCHED')")
    run_script(
        tmp_path,
        """
        import logging, os
        import model, optuna_mn

        logging.basicConfig(level=logging.INFO, format="%(message)s")
        REGISTRY, NAME = [], None

        def setup():
            global NAME
            NAME = "set"
            REGISTRY.append(os.environ["RANK"])
            os.environ["PATCHED"] = "patched"
            logging.getLogger("mine").setLevel(logging.DEBUG)

        def objective(trial, comm):
            logging.getLogger("mine").debug(f"{REGISTRY} {NAME} {model.PATCHED}")
            return 0

        cluster = optuna_mn.Cluster("mpi", ranks=2, setup=setup)
        optuna_mn.create_study(comm=cluster).optimize(objective, 2)
        assert (REGISTRY, NAME) == ([], None)
        """,
    )

    for trial in (0, 1):
        for rank in (0, 1):
            assert rank_log(tmp_path, trial, rank) == f"['{rank}'] set patched\n"


def test_an_error_in_setup_is_a_failure_to_start(mpi_cluster):
    def script(me):
        def setup():
            if os.environ["RANK"] == "1":
                raise KeyError("no such registry")

        me.study(comm=me.cluster(setup=setup)).optimize(lambda trial, comm: 0, 1)

    job = mpi_cluster(script, 2)

    assert (job.error.type, job.trials) == ("WorkerLostError", [])
    for words in ("On rank 1, `setup` raised", "KeyError: 'no such registry'", "Correct the"):
        assert words in job.error.message
    assert "Every host needs" not in job.error.message


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda trial, comm: 0, "The `setup` function is sent .* `lock` cannot be pickled"),
        (optuna_mn.Command(lambda trial: ["true"], metric="loss"), "Leave `setup` out"),
    ],
)
def test_a_setup_that_cannot_run_is_refused_at_once(tmp_path, objective, message):
    lock = threading.Lock()
    cluster = optuna_mn.Cluster("torch", ranks=1, log_dir=tmp_path, setup=lambda: lock)
    study = optuna_mn.create_study(comm=cluster)

    with pytest.raises((TypeError, ValueError), match=message):
        study.optimize(objective, 1)
    assert study.trials == []


HYDRA_APP = """
    import functools, json, logging
    import hydra, optuna_mn
    from hydra.core.hydra_config import HydraConfig
    from hydra.core.singleton import Singleton
    from omegaconf import OmegaConf

    OmegaConf.register_new_resolver("double", lambda value: 2 * value)

    def objective(cfg, trial, comm):
        cfg.width = 10 + trial.number
        seen = OmegaConf.to_container(cfg, resolve=True) | {"job": HydraConfig.get().job.name}
        logging.getLogger(__name__).info(json.dumps(seen))
        return 0

    @hydra.main(config_path=".", config_name="config", version_base=None)
    def main(cfg):
        setup = None
        if cfg.recipe:
            OmegaConf.to_container(cfg, resolve=True)
            setup = functools.partial(Singleton.set_state, Singleton.get_state())
        study = optuna_mn.create_study(comm=optuna_mn.Cluster("mpi", ranks=2, setup=setup))
        study.optimize(functools.partial(objective, cfg), 2)
        json.dump(OmegaConf.to_container(cfg, resolve=True), open("driver.json", "w"))

    main()
"""


def test_a_hydra_app_works_by_the_recipe_to_which_the_error_points(tmp_path):
    config = """
        recipe: false
        width: 1
        wider: ${double:${width}}
        began: ${now:%M.%S.%f}
        output: ${hydra:runtime.output_dir}
    """
    write(tmp_path, "config.yaml", config)
    run_script(tmp_path, HYDRA_APP, "recipe=true")
    in_driver = read_json(tmp_path / "driver.json")

    for trial, rank in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        _, _, seen = rank_log(tmp_path, trial, rank).partition("[__main__][INFO] - ")
        own = {"width": 10 + trial, "wider": 20 + 2 * trial, "job": "tune"}
        assert json.loads(seen) == in_driver | own

    code, output = processes.run([sys.executable, "tune.py"], tmp_path)
    recipe = "functools.partial(Singleton.set_state, Singleton.get_state())"
    assert (code, "UnsupportedInterpolationType" in output, recipe in output) == (1, True, True)
    assert recipe in (processes.ROOT / "docs" / "script.md").read_text()
