"""The training objectives, each behind the `Task` interface."""
