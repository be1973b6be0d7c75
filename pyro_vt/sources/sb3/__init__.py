"""Sources from Stable-Baselines3 DQN archives, read without that package and without running their code."""
