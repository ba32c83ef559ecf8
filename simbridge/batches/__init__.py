"""Work that runs unattended: many builds, and whole studies."""
