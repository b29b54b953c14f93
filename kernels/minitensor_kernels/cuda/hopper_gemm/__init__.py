"""Half-precision products and convolutions on sm_90: one persistent kernel, fed by TMA, that multiplies with wgmma."""
