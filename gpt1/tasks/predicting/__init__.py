"""From examples to token sequences, predictions, scores and an exported model."""
