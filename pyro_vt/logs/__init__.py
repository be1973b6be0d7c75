"""Transitions that another controller made: tables, the files that hold them, and their chains."""
