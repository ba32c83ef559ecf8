"""System identification of actuators and contacts from real logs."""
