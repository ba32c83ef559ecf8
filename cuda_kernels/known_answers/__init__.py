"""Known-answer checks, which compare every kernel with a reference and return the largest error."""
