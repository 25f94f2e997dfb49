import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "sort_numbers.py"


@pytest.mark.slow
def test_the_example_learns_to_sort():
    printed = subprocess.run([sys.executable, EXAMPLE, "--steps", "300"], capture_output=True, text=True, check=True)
    assert float(re.search(r"([\d.]+)% of 1,000 new lists", printed.stdout)[1]) > 85
