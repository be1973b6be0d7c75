"""The one-run interface that users hold, the table of method names, and training sources with those."""
