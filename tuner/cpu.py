"""The released name of `tuner.backends.cpu`. It has no public names, but stays importable."""
