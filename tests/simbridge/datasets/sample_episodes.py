"""Seeded episodes with every kind of feature. As a program, it adds them to a folder until it is killed."""

import sys
from pathlib import Path

import numpy as np

from simbridge.datasets.layout import Feature
from simbridge.datasets.writer import DatasetWriter

FRONT, WRIST, SIDE = (f"observation.images.{camera}" for camera in ("front", "wrist", "side"))
FEATURES = {
    FRONT: Feature("video", (64, 96, 3)),
    WRIST: Feature("video", (33, 47, 3)),
    SIDE: Feature("image", (21, 30, 3)),
    "observation.depth.front": Feature("float32", (24, 32)),
    "observation.points": Feature("float32", (50, 3)),
    "action": Feature("float32", (3,), ("x", "y", "grip")),
    "contacts": Feature("int64", (2,)),
    "next.reward": Feature("float32", (1,)),
    "next.success": Feature("bool", (1,)),
}
ABOUT = {"policy": "expert", "cameras": {"size": (64, 96)}}
TASKS = ["Lift the cube.", "Push the bowl."]
# At this rate a file is full after about five episodes, so a short run packs several.
SLOW_FPS = 0.1


def make_frames(rng, length, height, width):
    """A square that moves over a gradient whose blue differs widely from each frame to the next."""
    rows, columns = np.mgrid[:height, :width]
    frames = np.empty((length, height, width, 3), np.uint8)
    frames[..., 0], frames[..., 1] = 40 + 150 * rows / height, 40 + 150 * columns / width
    frames[..., 2] = ((rng.integers(200) + 37 * np.arange(length)) % 200 + 20)[:, None, None]
    for step, frame in enumerate(frames):
        frame[6:14, step : step + 8] = (230, 30, 30)
    return frames


def make_episode(seed, features=FEATURES):
    rng = np.random.default_rng(seed)
    length = [12, 1, 23, 7][seed % 4]
    return {
        key: make_frames(rng, length, *feature.shape[:2])
        if feature.is_image
        else (rng.normal(size=(length, *feature.shape)) * 3).clip(0).astype(feature.dtype)
        for key, feature in features.items()
    }


def open_writer(folder, fps=10, features=FEATURES, about=ABOUT):
    return DatasetWriter(folder, fps, features, "panda", about)


def add_next(dataset):
    seed = len(dataset.records)
    dataset.add(make_episode(seed), TASKS[seed % 2], {"seed": seed})


def write(folder, count, fps=10):
    with open_writer(folder, fps) as dataset:
        while len(dataset.records) < count:
            add_next(dataset)
    return folder


if __name__ == "__main__":
    while True:
        with open_writer(Path(sys.argv[1]), SLOW_FPS) as dataset:
            for _ in range(7):
                print(len(dataset.records), flush=True)
                add_next(dataset)
            print(len(dataset.records), flush=True)
