"""A model by way of its file."""

import ptpe_filter as pf


def reloaded(model, path, **examples):
    pf.save(model, path, **examples)
    return pf.load(path)
