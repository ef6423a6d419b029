"""The kernels for CUDA devices, in Triton. Only the modules named `*_kernels` import it."""
