"""The back ends that run a model's torch modules on a CPU or a GPU."""
