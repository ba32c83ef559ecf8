"""The program that lerobot_process.py runs. It only calls LeRobot, and imports nothing of ours."""

import json
import sys
from pathlib import Path

import numpy as np
import torch


def lerobot_dataset():
    # torchvision's compiled operators fit one build of PyTorch only, so scripts/setup removes them. LeRobot's
    # data sets use none, but torchvision does not import unless this one is declared.
    torch.library.define("torchvision::nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset


def load(folder, output):
    dataset = lerobot_dataset()("local/test", root=folder, video_backend="pyav")
    frames = [dataset[index] for index in range(len(dataset))]
    arrays = {key: np.stack([np.asarray(frame[key]) for frame in frames]) for key in frames[0]}
    for key in dataset.meta.camera_keys:
        arrays[key] = np.rint(arrays[key] * 255).astype(np.uint8).transpose(0, 2, 3, 1)
    for key, statistics in dataset.meta.stats.items():
        arrays |= {f"stats/{key}/{name}": value for name, value in statistics.items()}
    np.savez(output, **arrays)


def write(folder, source, settings):
    fps, features, episodes_per_file = json.loads(settings)
    features = {key: entry | {"shape": tuple(entry["shape"])} for key, entry in features.items()}
    dataset = lerobot_dataset().create("local/test", fps, features, root=folder, robot_type="so101")
    dataset.meta.update_chunk_settings(chunks_size=2)
    for number, path in enumerate(sorted(Path(source).glob("*.npz"))):
        # A limit that any episode exceeds makes LeRobot start its next files.
        limit = 100 if number % episodes_per_file else 1e-6
        dataset.meta.update_chunk_settings(data_files_size_in_mb=limit, video_files_size_in_mb=limit)
        episode = dict(np.load(path))
        for values in zip(*episode.values(), strict=True):
            dataset.add_frame(dict(zip(episode, values, strict=True)) | {"task": "Lift the cube."})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


if __name__ == "__main__":
    {"load": load, "write": write}[sys.argv[1]](*sys.argv[2:])
