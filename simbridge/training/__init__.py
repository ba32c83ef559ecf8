"""Train policies in a scene: by cloning demonstrations, by reinforcement, or from a teacher."""
