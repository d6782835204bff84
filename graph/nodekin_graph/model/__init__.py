"""The model directory: its manifest, file names, verification and format migrations."""
