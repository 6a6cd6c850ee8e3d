"""X-learning: back-propagation interleaved with structural steps."""
