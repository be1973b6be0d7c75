import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # For agent_toys, which other processes import too.
