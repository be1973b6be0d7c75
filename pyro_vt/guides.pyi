from guides import *  # noqa: F403
