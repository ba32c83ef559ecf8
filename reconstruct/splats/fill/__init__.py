"""The fill: inferred splats that continue a scan's table, floor and walls, and close the room around them."""
