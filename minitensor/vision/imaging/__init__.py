"""What the transforms do, to a Pillow image or to a tensor [..., C, H, W] alike."""
