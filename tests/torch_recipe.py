"""Run the manual's PyTorch recipe, in an environment that has torch: make torch"""

import contextlib
import re
import tempfile
from pathlib import Path

if __name__ == "__main__":
    page = (Path(__file__).parents[1] / "docs/events.md").read_text()
    samples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (recipe,) = (sample for sample in samples if "import torch" in sample)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(recipe, {"__name__": "recipe"})
