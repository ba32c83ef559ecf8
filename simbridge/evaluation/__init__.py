"""Policy evaluation: seeded rollouts, leaderboards with paired tests, scene grades, and the output files."""
