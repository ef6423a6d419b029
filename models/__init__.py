"""What one model needs: item layout, family adapters, encoders, decoder and kernels."""
