"""The scene folder: its manifest, reader and writer, its PLY, OBJ and URDF files, and the entity table."""
