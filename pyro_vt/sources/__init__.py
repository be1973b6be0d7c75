"""Solved tasks: sets of Q-functions, and how to get them."""
