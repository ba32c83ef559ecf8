"""Instance segmentation of the fused surface, from geometry and from SAM's or the user's image masks."""
