"""The steps of the pipeline that combine several packages and follow the `BuildConfig`."""
