"""Which channels of a network are tied, and how to change its shape safely."""
