"""The one loop and its resumable state."""
