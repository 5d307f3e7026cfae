"""From a function and a Gaussian to a statistical linearisation, on the torch engine."""
