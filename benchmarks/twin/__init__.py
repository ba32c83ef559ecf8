"""The twin test. MuJoCo is a simulated stand-in for a real place, which we know only from recordings."""
