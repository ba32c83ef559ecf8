"""Cases for every kernel whose answers are computed without it. Each check returns its largest error."""
