"""Train policies in a scene by behavior cloning, DAgger, PPO or SAC."""
