"""A Hydra app, which knows nothing of Optuna."""

import logging
import os
import time

import hydra
from hydra.core.config_store import ConfigStore

ConfigStore.instance().store(name="config", node={"optimizer": {"lr": 0.1}, "epochs": 3})
log = logging.getLogger(__name__)


@hydra.main(version_base=None, config_name="config")
def main(config):
    weight = 1.0
    for epoch in range(config.epochs):
        weight -= config.optimizer.lr * 2 * weight
        if os.environ["RANK"] == "0":
            log.info("Epoch %d | val/loss: %.4f | loss: %.4f", epoch, weight**2, 2 * weight**2)
        time.sleep(0.01)


main()
