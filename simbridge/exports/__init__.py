"""Export a scene to the formats of other simulators and viewers, or a scan to nerfstudio's."""
