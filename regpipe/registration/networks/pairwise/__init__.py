"""The networks that register one scan to another: Inception-TransMorph, VoxelMorph and VTN."""
