"""The stored scene: its manifest, its writer and its reader."""
