"""Questions about IR. An analysis reads, and changes no op; the passes act on its answers."""
