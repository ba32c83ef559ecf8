"""How well success in simulation predicts success on the real robot."""
