"""PyBullet's own client, for the peers and data generators that do not go through simbridge."""

from reconstruct.runtime.process import silence_native_output

with silence_native_output():  # PyBullet prints a banner.
    import pybullet
    from pybullet_utils.bullet_client import BulletClient

__all__ = ["BulletClient", "connect", "pybullet"]


def connect() -> BulletClient:
    """Start a simulation without a window, which reads every mesh file afresh."""
    with silence_native_output():
        client = BulletClient(pybullet.DIRECT)
    client.setPhysicsEngineParameter(enableFileCaching=0)
    return client
