"""The presets. A wheel has them in this folder; a clone has them in its top-level configs/."""

from pathlib import Path

_HERE = Path(__file__).parent
if not (_HERE / "tiny.py").exists():
    __path__.append(str(_HERE.parent.parent / "configs"))
