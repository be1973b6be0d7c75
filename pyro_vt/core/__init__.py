"""What every learner shares: spaces, seeds, the loop, histories, settings and storage. No Torch."""
