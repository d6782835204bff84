"""The back ends that run a model's stages, and the selection of a CPU or a GPU."""
