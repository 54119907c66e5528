"""The trainer behind `skerry train`. Start reading at `loop.py`."""
