"""What a policy observes: cameras, joints and state."""
