"""Several observables of the same events, as one result."""
