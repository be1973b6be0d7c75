"""Learners of Q-functions: the variational methods and their rivals."""
