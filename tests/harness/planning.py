"""Which tests run, in which order, and on which of pytest-xdist's workers."""

import collections

LAUNCHER_FIXTURES = ("launch", "either_mpi", "mpich_or_torch", "job_or_cluster", "cluster")
# Their tests are the longest, so they are done well before the end.
SLOW_FOLDERS = ("cli", "cluster", "frameworks")


def params_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def launchers_of(item):
    return {value for name, value in params_of(item).items() if name in LAUNCHER_FIXTURES}


def is_a_repeat_on_a_cluster(item):
    """A job is shared by many tests, but a `Cluster` starts its workers for each one."""
    params, chosen = params_of(item), item.get_closest_marker("on_a_cluster_only_with")
    if chosen is None or params["job_or_cluster"] != "cluster-mpi":
        return False
    return any(params[name] != value for name, value in chosen.kwargs.items())


def shares_slurm(item):
    """A test that asks for Slurm only while it runs has one of its own, like a marked one."""
    return "slurm" in item.fixturenames and not item.get_closest_marker("own_slurm")


def shared_jobs_of(item):
    """Tests that share jobs which are slow to start go to one worker, which starts them once."""
    kinds = launchers_of(item) | {params_of(item).get("kind")}
    if {"start", "to_the_end"} & set(item.function.__code__.co_names):
        return None
    if "torch" in kinds or "torchrun" in item.fixturenames:
        return f"torch-{item.path.parent.name}"
    if "chainer" in item.path.name:
        return "chainer"
    return "openmpi" if "openmpi" in kinds else None


def mixed(items):
    """Spread each file's tests over the run, so that those which wait meet those which compute."""
    files, places = collections.defaultdict(list), {}
    for item in items:
        files[item.path].append(item)
    for path, tests in files.items():
        for index, item in enumerate(tests):
            is_slow = path.parent.name in SLOW_FOLDERS or item.get_closest_marker("cluster")
            place = (index + 0.5) / len(tests) * (0.8 if is_slow else 1)
            places[item] = place + bool(item.get_closest_marker("deadline"))
    return sorted(items, key=places.get)
