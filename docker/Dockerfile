FROM python:3.12-slim-bookworm

# Debian replaces these with each security fix, so a pinned version would soon fail to install.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client openssh-server \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && useradd --create-home --uid 1000 --password '*' tuner \
    && install -d -o tuner -m 755 /secrets

WORKDIR /app
COPY . .
# The versions come from pyproject.toml.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "pip>=25.3" \
    && pip install --no-cache-dir --build-constraint build-constraints.txt \
        ".[mpich,chainer,postgresql]" scikit-learn optuna-dashboard

ENV OMP_NUM_THREADS=1
USER 1000
ENTRYPOINT ["/app/docker/entry.sh"]
