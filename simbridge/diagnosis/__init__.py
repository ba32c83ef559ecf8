"""Which source of the gap a policy is sensitive to, and which one a real log points at."""
