"""What one model needs: its inputs, layers and kernels, and the families built from them."""
