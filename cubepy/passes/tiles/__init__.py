"""From a tile kernel, which describes one instance, to IR for units. No back end sees a tile."""
