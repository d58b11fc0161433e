"""What a reader may skip: the plumbing around the algorithm in ppo_demo.py. See docs/architecture.md."""
