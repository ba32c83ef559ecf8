"""Short training runs, in this process."""

import torch

import simbridge
from simbridge.training.config import TrainingConfig
from simbridge.training.run import train


def trained(scene, folder, task="reach", target=None, randomize=False, workers=1, **plan):
    env = simbridge.make_env(scene, task, target, randomize=randomize)
    train(
        env,
        folder,
        TrainingConfig(**{"evaluations": 0, "image_size": 32} | plan),
        workers,
        torch.device("cpu"),
    )
    return folder
