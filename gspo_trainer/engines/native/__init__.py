"""The built-in engine: a key/value cache that holds each prompt once, decoded through the model's own modules."""
