"""The torch layers and networks, with their training and evaluation."""
