"""The pass that turns the extents of padded tiles into loop bounds."""
