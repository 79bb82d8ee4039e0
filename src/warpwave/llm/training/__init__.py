"""The private parts of fine-tuning."""
