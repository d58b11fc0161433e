"""Files to prompts to tokens, and responses to scores."""
