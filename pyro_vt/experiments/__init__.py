"""Many runs of several methods on a family of tasks."""
