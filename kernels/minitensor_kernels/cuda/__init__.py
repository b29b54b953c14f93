"""CUDA kernels, the toolchain that compiles them with no GPU, the driver layer, and an emulator."""
