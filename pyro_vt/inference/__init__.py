"""The ELBO and the optimisers that `pyro.infer.SVI` runs."""
