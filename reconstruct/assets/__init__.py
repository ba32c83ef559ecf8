"""Import meshes and URDFs that were not scanned, such as robots and added objects, and make their splats."""
