"""Questions about a model that take more than one readout to answer."""
