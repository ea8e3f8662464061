"""What the model acts on in an episode: the user's tools, environment or agent, and the chat format between them."""
