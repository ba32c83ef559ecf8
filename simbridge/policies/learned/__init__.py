"""The policies that `simbridge train` produces: their files, network and inference. None needs PyBullet."""
