"""Container images, made of a minimal Debian and conda-forge's Python, with no registry."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness.processes import ROOT, need

APPTAINER = Path(sys.prefix) / "apptainer/bin/apptainer"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def build(*line, **options):
    done = subprocess.run(
        list(map(str, line)), capture_output=True, text=True, timeout=900, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def debian_with_python(folder, prefix, *packages):
    """A root file system that has conda-forge's packages under `prefix`."""
    need("debootstrap", "micromamba")
    build("debootstrap", "--variant=minbase", "bookworm", folder)
    shutil.rmtree(folder / prefix.lstrip("/"), ignore_errors=True)
    places = [f"--prefix={folder}{prefix}", f"--relocate-prefix={prefix}"]
    build("micromamba", "create", "-y", "-q", "-c", "conda-forge", *places, "pip", *packages)
    return folder


def with_torch(folder):
    """A sandbox for Apptainer. Its Python, torch 2.6 and optuna-mn are at paths of its own."""
    debian_with_python(folder, "/opt/env", "python=3.10", "pytorch=2.6.0=cpu_generic*")
    build(folder / "opt/env/bin/python", "-m", "pip", "install", "--quiet", f"{ROOT}[torch]")
    (settings := folder / ".singularity.d/env").mkdir(parents=True)
    (settings / "90-environment.sh").write_text("export PATH=/opt/env/bin:$PATH\n")
    return folder


def build_dockerfile(folder, name):
    """Build ours on a stand-in for its base. Return the words that run buildah on that storage."""
    need("buildah")
    buildah = ["buildah", f"--root={folder}/storage", f"--runroot={folder}/run"]
    buildah.append("--storage-driver=vfs")
    dockerfile = ROOT / "docker/Dockerfile"
    base, version = re.findall(r"^FROM (python:([\d.]+)\S*)", dockerfile.read_text())[0]
    root = debian_with_python(folder / "base", "/usr/local", f"python={version}")
    # Its pip must trust whatever this machine's does.
    shutil.copy(CERTIFICATES, root / "etc/trusted.crt")
    container = build(*buildah, "from", "scratch")
    build(*buildah, "add", container, root, "/")
    settings = ["--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", "--env=PIP_CERT=/etc/trusted.crt"]
    build(*buildah, "config", *settings, container)
    build(*buildah, "commit", "--rm", container, base)
    options = ["--pull-never", "--isolation=chroot", f"--file={dockerfile}", f"--tag={name}"]
    build(*buildah, "build", *options, ROOT)
    return buildah
