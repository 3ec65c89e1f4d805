"""Times whole training steps under each guard, interleaved with unprotected ones."""
