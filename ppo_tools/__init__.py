"""One script each: python -m ppo_tools.NAME"""

import sys
from pathlib import Path

# `python -m` looks in the current folder first, where the user may have a reward.py of their own.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
