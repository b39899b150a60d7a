"""The step that clamps, tables and path algorithms share: a maximum of minima of linear forms."""
