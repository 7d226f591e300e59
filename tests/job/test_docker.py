"""The Docker files. `make test-release` also builds the image, and runs it under buildah."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from harness import images, processes
from harness.hosts import ADDRESSES, OVER_TCP
from harness.postgres import Postgres
from harness.processes import BIN, ROOT, need, wait_until
from harness.sshd import WITH_ITS_FOLDER

pytestmark = pytest.mark.cluster


def test_the_dockerfile_and_the_compose_file():
    need("docker-compose")
    subprocess.run([BIN / "hadolint", ROOT / "docker/Dockerfile"], check=True, timeout=60)
    line = ["docker-compose", "-f", ROOT / "docker/compose.yaml", "config", "--format", "json"]

    services = json.loads(subprocess.check_output(line, timeout=60))["services"]

    assert set(services) == {"secrets", "db", "node1", "node2", "dashboard"}
    assert [p["host_ip"] for s in services.values() for p in s.get("ports", ())] == ["127.0.0.1"]


def from_the_checkout(folder, secrets):
    """Return a function that gives the words which run the entry point with some variables."""
    need("sshd", "ssh")

    def entry(env):
        variables = (f"{name}={value}" for name, value in (env | {"SECRETS": secrets}).items())
        return [*WITH_ITS_FOLDER, "env", *variables, ROOT / "docker/entry.sh"]

    return entry


def from_the_image(folder, secrets):
    buildah = images.build_dockerfile(folder, "built")
    container = images.build(*buildah, "from", "--pull-never", "built")
    config = json.loads(images.build(*buildah, "inspect", container))["OCIv1"]["config"]
    # As a new volume does, it takes over the owner of the image's folder.
    os.chown(secrets, int(config["User"]), -1)
    options = ["--isolation=chroot", "--no-hosts", "--volume=/etc/hosts:/etc/hosts:ro"]
    options.append(f"--volume={secrets}:/secrets")

    def entry(env):
        variables = (f"--env={name}={value}" for name, value in env.items())
        return [*buildah, "run", *options, *variables, container, *config["Entrypoint"]]

    return entry


@pytest.mark.parametrize(
    "prepare", [from_the_checkout, pytest.param(from_the_image, marks=pytest.mark.release)]
)
def test_each_role_of_the_entry_point_on_two_hosts(hosts, tmp_path, prepare):
    (secrets := tmp_path / "secrets").mkdir()
    entry, env = prepare(tmp_path, secrets), dict(OVER_TCP)

    def role(host, *words):
        return hosts.on(host, *entry(env), *words)

    assert processes.run(role("node1", "secrets"), tmp_path) == (0, "")
    password = (secrets / "password").read_text().strip()

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            contextlib.closing(Postgres(hosts.on("node3"), ADDRESSES["node3"]))
        )
        server.query(f"CREATE USER optuna PASSWORD '{password}'")
        server.query("CREATE DATABASE optuna OWNER optuna")
        env["STORAGE"] = f"postgresql+psycopg2://optuna@node3:{server.port}/optuna"
        node = stack.enter_context(processes.Launched(role("node2", "node"), tmp_path))

        code, output = processes.run(role("node1", "search", "--trials", 1), tmp_path)

        assert code == 0, output + node.output
        assert "1 complete and 0 pruned trials" in output
        user = "tuner" if prepare is from_the_image else "root"
        assert f"Accepted publickey for {user}" in node.output
        assert hosts.packets() > 1000
        dashboard = stack.enter_context(processes.Launched(role("node1", "dashboard"), tmp_path))
        wait_until(lambda: "Listening" in dashboard.output)
        fetch = (
            "import http.client; c = http.client.HTTPConnection('node1:8080'); "
            "c.request('GET', '/api/studies'); print(c.getresponse().read())"
        )
        line = hosts.on("node2", sys.executable, "-c", fetch)
        wait_until(lambda: "digits" in processes.run(line, tmp_path)[1])
