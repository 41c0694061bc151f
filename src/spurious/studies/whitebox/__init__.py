"""White-box analysis of a local model's activations."""
