"""Other people's models, on the real packages. These have an environment of their own: see `make test-packages`."""
