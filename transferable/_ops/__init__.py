"""The operations. Each says what happens at a leaf, and leaves the rest to the engine."""
