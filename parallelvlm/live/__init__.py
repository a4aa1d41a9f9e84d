"""Live video. Only this part opens addresses and devices. Start reading at `watch.py`."""
