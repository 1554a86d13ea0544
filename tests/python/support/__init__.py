"""What the tests share: formulas, cases and small models. No module here holds a test."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
