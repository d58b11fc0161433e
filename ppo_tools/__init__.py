"""One script each: python -m ppo_tools.NAME"""
