"""Reinforcement learning for Hugging Face causal language models with GSPO."""
