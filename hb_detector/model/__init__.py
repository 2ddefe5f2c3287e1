"""The trained model, its file format, its training and its detector."""
