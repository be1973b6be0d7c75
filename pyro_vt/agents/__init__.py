"""The one-run interface that users hold, and the table of method names."""
