"""A Hugging Face model as a function from responses to log-probs: loading, LoRA, packing, attention and the head."""
