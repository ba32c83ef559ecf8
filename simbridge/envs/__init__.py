"""The Gymnasium environments, single and vectorized."""
