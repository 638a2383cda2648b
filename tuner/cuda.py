"""The released name of `tuner.backends.cuda`. It has no public names, but stays importable."""
