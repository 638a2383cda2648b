"""llama.cpp, as its own llama-bench times it."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

from registry import Target


def seconds(program: Path, file: Path, prompt: int, tokens: int) -> float:
    """For a prompt of that length, or for each of so many tokens. The other count is 0."""
    options = {"-m": file, "-p": prompt, "-n": tokens, "-r": 1, "-t": Target.host().threads}
    command = [program, "-o", "json", *(str(word) for pair in options.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["avg_ns"] / 1e9 / (tokens or 1)
