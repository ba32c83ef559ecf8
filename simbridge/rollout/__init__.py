"""The rollout loop, its workers, failure classification and replays."""
